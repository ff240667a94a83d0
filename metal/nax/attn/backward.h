// The nax layer's backward loop, for dQ or for dK and dV. kernels/attention_backward.h defines the
// notation.
//
// Layout: the WN simdgroups of a row group divide the work in two ways. First each finds P and dS
// for its own 32 columns of the block, over the whole head dim, so that no score or exponential is
// computed twice. Then they exchange those fragments, and each accumulates its own dim slice of the
// gradients over the whole block. BK columns of the resident arrays are in registers at a time.
// Bounds: the loaders clamp the reads, and only the tile's rows are written.
#pragma once

#include <steelkit/kernels/attention_backward.h>
#include <steelkit/nax/attn/mma.h>
#include <steelkit/nax/attn/partition.h>

namespace steelkit {
namespace nax {

template <typename Wiring>
struct BackwardLoop {
 private:
  using In = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename In::Element;
  using Coord = ThreadCoord<Shape>;
  using DimExchange = Exchange<ScoreOperand<T>, Shape>;

  STEELKIT_CONST bool kSlicesDim = Shape::WN > 1;
  STEELKIT_CONST int kGradients = Wiring::kForKeys ? 2 : 1;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    metal::conditional_t<kSlicesDim, DimExchange, Empty> exchange[kGradients]; // dS, then P
  };

  static_assert(Shape::BN == kFragmentCols * Shape::WN, "BN must be 32 * WN");
  static_assert(sizeof(Storage) <= 32768, "the tile needs over 32 KB: lower WM or WN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const In in = wiring.in;
      if (in.q.first.is_near() && in.k.first.is_near() && in.v.first.is_near() &&
          wiring.d_out.first.is_near()) {
        run_tile<true>(wiring, wiring.tile(i), storage, Coord::of(worker));
      } else {
        run_tile<false>(wiring, wiring.tile(i), storage, Coord::of(worker));
      }
    }
  }

 private:
  // The wiring's resident array, streamed array and gradient number `Which`.
  template <int Which, bool Near>
  struct Arrays {
    STEELKIT_CONST int kDim = Which ? In::kValueDim : In::kDim;
    using WholeDim = DimSlice<kDim, kQKStep>;
    using Slice = DimSlice<kDim, kPVStep, Shape::WN>;

    ResidentTile<T, WholeDim, Shape::BK, Near> resident;
    OutputTile<T, Slice> grad = {};
    View<T> streamed = {};

    STEELKIT_FUNC Arrays(View<T> rows) thread : resident({rows, {}}) {}

    // resident streamed^T, for the 32 columns from `col`
    STEELKIT_FUNC Scores<T> scores(int col) thread {
      Scores<T> product = {};
      resident.multiply(product, DeviceLoader<T, WholeDim, Near>{streamed, {}, col});
      return product;
    }

    // grad += left streamed, where `left` is the 32 columns of dS or P from `col`
    STEELKIT_FUNC void accumulate(const thread ScoreOperand<T>& left, int col, Coord coord) thread {
      grad.multiply_add(
          left, DeviceLoader<T, Slice, Near>{streamed, Slice::of(coord.dim_slice), col});
    }

    STEELKIT_FUNC void
    store(const thread Wiring& wiring, attn::BackwardTile tile, Coord coord) const thread {
      grad.template store<T>(Slice::of(coord.dim_slice), tile.count - coord.top(), [&](int row) {
        return wiring.destination(Which, tile, coord.top() + row);
      });
    }
  };

  struct GradFragments {
    ScoreOperand<T> ds;
    ScoreOperand<T> p;
  };

  template <bool Near>
  static STEELKIT_FUNC void
  run_tile(Wiring wiring, attn::BackwardTile tile, threadgroup Storage& storage, Coord coord) {
    const bool has_rows = coord.top() < tile.count;
    const int top = tile.first + lesser(coord.top(), tile.count - 1);
    Arrays<0, Near> arrays0(wiring.resident(0, tile).from(top, 0)); // Q and K
    Arrays<1, Near> arrays1(wiring.resident(1, tile).from(top, 0)); // dO and V

    // Resident queries have their RowStats loaded once. Streamed ones load them for each score.
    RowPair<attn::RowStats> stats = {};
    if (!Wiring::kForKeys) {
      each_row<T>([&](int row) {
        stats.of(row) = wiring.row_stats(wiring.indices(tile, 0, coord.top() + row, 0));
      });
    }

    STEELKIT_ROLLED
    for (int pass = 0; pass < wiring.passes(); ++pass) {
      arrays0.streamed = wiring.streamed(0, tile, pass);
      arrays1.streamed = wiring.streamed(1, tile, pass);
      const auto blocks = wiring.blocks(tile, pass);

      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const attn::Block block = blocks.at(j);
        const int cols = lesser(arrays0.streamed.rows - block.first, Shape::BN);
        const int fragments = has_rows ? ceil_div(cols, kFragmentCols) : 0;

        // The simdgroup with dim slice n finds the block's nth fragment of P and dS.
        GradFragments own = {};
        if (coord.dim_slice < fragments) {
          // S = Q K^T,  dP = dO V^T
          const int col = block.first + coord.dim_slice * kFragmentCols;
          const Scores<T> s = arrays0.scores(col);
          const Scores<T> dp = arrays1.scores(col);

          // P = exp(S - lse),  dS = P * (dP - delta)
          const auto indices = [&](GridCell at) {
            return wiring.indices(tile, pass, coord.top() + at.row, col + at.col);
          };
          Scores<T>::each([&](int i, GridCell at) {
            const attn::ScoreGrads grads = wiring.softmax_backward(
                s.values[i], dp.values[i], indices(at),
                Wiring::kForKeys ? wiring.row_stats(indices(at)) : stats.of(at.row));
            own.ds.values[i] = T(grads.ds);
            own.p.values[i] = T(grads.p);
          });
          if (!block.is_full) {
            Scores<T>::each([&](int i, GridCell at) {
              if (!wiring.sees(indices(at), col + at.col)) {
                own.ds.values[i] = own.p.values[i] = T(0);
              }
            });
          }
        }

        // dQ += dS K, or else dK += dS^T Q and dV += P^T dO
        put(own, storage, coord);
        STEELKIT_ROLLED
        for (int n = 0; n < fragments; ++n) {
          const int col = block.first + n * kFragmentCols;
          arrays0.accumulate(get(own.ds, storage, 0, coord, n), col, coord);
          if constexpr (Wiring::kForKeys) {
            arrays1.accumulate(get(own.p, storage, 1, coord, n), col, coord);
          }
        }
      }
    }

    arrays0.store(wiring, tile, coord);
    if constexpr (Wiring::kForKeys) {
      arrays1.store(wiring, tile, coord);
    }
  }

  // Shares this simdgroup's fragments with the rest of its row group.
  static STEELKIT_FUNC void
  put(const thread GradFragments& own, threadgroup Storage& storage, Coord coord) {
    if constexpr (kSlicesDim) {
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      STEELKIT_UNROLL
      for (int which = 0; which < kGradients; ++which) {
        DimExchange::put(storage.exchange[which], coord, which ? own.p : own.ds);
      }
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    } else {
      keep_in_step();
    }
  }

  // The block's nth fragment of dS, or of P if `which` is 1.
  static STEELKIT_FUNC ScoreOperand<T> get(
      const thread ScoreOperand<T>& own, threadgroup Storage& storage, int which, Coord coord,
      int n) {
    if constexpr (kSlicesDim) {
      return DimExchange::get(storage.exchange[which], coord, n);
    } else {
      return own;
    }
  }
};

} // namespace nax
} // namespace steelkit
