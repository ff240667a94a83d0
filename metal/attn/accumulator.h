// What the steel layer's forward loops keep for a strip of rows: the online softmax, and the sums.
//
// Layout: as in team.h.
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
  using Scores = Fragments<Seat<Shape>::kFragments>;
  using Results = Sums<Shape, Wiring::Operands::kValueDim>;
  STEELKIT_CONST int kScores = 2 * Seat<Shape>::kFragments; // of a lane

  Softmax softmax;
  Results sums;

  // S = mask(score(Q K^T))
  static STEELKIT_FUNC void score(
      const thread Wiring& wiring, Place row, Block block, Seat<Shape> seat,
      thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores.set(i, wiring.score(scores.get(i), row, block.first + seat.line(i)));
    }
    if (!block.whole) {
      STEELKIT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        scores.set(i, wiring.sees(row, block.first + seat.line(i)) ? scores.get(i) : hidden());
      }
    }
  }

  // m' = max(m, S),  P = exp(S - m'),  O = exp(m - m') O.  The scores become P.
  STEELKIT_FUNC void weigh(thread Scores& scores, float factor) thread {
    float highest = scores.get(0);
    STEELKIT_UNROLL
    for (int i = 1; i < kScores; ++i) {
      highest = metal::fmax(highest, scores.get(i));
    }
    sums.scale(softmax.lift(highest_in_row(highest), factor));
    STEELKIT_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores.set(i, softmax.admit(scores.get(i), factor));
    }
  }

  // O = O / l, once `softmax` has the whole row's total.
  template <typename Rows>
  STEELKIT_FUNC void
  store(const thread Wiring& wiring, Rows tile, Place row, Seat<Shape> seat) thread {
    if (seat.row < tile.count) {
      sums.scale(wiring.close(tile, row, softmax, seat.leads()));
      sums.store(wiring.destination(tile, row), seat);
    }
  }
};

} // namespace attn
} // namespace steelkit
