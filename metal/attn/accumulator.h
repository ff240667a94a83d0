// The running state of the steel layer's forward loops: a row's m and l, and its output O.
//
// Layout: as in partition.h.
// Bounds: only the tile's rows are written.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/attn/mma.h>
#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct Accumulator {
  using Shape = typename Wiring::Shape;
  using Row = typename Wiring::Row;
  using Scores = Fragments<ThreadCoord<Shape>::kFragments>;
  using Output = OutputTile<Shape, Wiring::Operands::kValueDim>;
  STEELKIT_CONST int kScores = 2 * ThreadCoord<Shape>::kFragments; // of a lane

  Softmax softmax;
  Output o;

  // S = mask(score_mod(S))
  static STEELKIT_FUNC void apply_mods(
      const thread Wiring& wiring, Row row, Block block, ThreadCoord<Shape> coord,
      thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores.set(i, wiring.score(scores.get(i), row, block.first + coord.score_col(i)));
    }
    if (!block.is_full) {
      STEELKIT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const int key = block.first + coord.score_col(i);
        scores.set(i, wiring.sees(row, key) ? scores.get(i) : neg_inf());
      }
    }
  }

  // One step of the online softmax. It overwrites S with P.
  STEELKIT_FUNC void softmax_step(thread Scores& scores, float scale) thread {
    // m' = max(m, rowmax S),  l = exp(m - m') l,  O = exp(m - m') O
    float block_max = scores.get(0);
    STEELKIT_UNROLL
    for (int i = 1; i < kScores; ++i) {
      block_max = metal::fmax(block_max, scores.get(i));
    }
    o.scale(softmax.update_max(Fragment::RowLanes::max(block_max), scale));

    // P = exp(S - m'),  l += rowsum P
    STEELKIT_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores.set(i, softmax.accumulate_exp(scores.get(i), scale));
    }
  }

  // O = O / l. The caller must first add up l over the threads that share the row.
  template <typename Tile>
  STEELKIT_FUNC void
  store(const thread Wiring& wiring, Tile tile, Row row, ThreadCoord<Shape> coord) thread {
    if (coord.row < tile.count) {
      o.scale(wiring.finalize(tile, row, softmax, coord.is_row_leader()));
      o.store(wiring.destination(tile, row), coord);
    }
  }
};

} // namespace attn
} // namespace steelkit
