// The nax layer's loop for attention's gradients: the forward loop's two products, twice over.
//
// Layout: a team owns 16 kept rows. Each of its WN members weighs its own 32 lines of a block, at
// full depth, so that no score or exponential is found twice. They pass the weights round, and each
// sums its own columns over the whole block. BK columns of the kept arrays are held at a time.
// Bounds: reads are those of lines.h, and only the tile's rows are written.
#pragma once

#include <steelkit/kernels/attention_backward.h>
#include <steelkit/nax/attn/products.h>
#include <steelkit/nax/attn/team.h>

namespace steelkit {
namespace nax {

template <typename Wiring>
struct BackwardLoop {
 private:
  using In = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename In::Element;
  using Passed = Exchange<Weights<T>, Shape>;

  STEELKIT_CONST bool kDivides = Shape::WN > 1;
  STEELKIT_CONST int kResults = Wiring::kForKeys ? 2 : 1;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    metal::conditional_t<kDivides, Passed, NoRoom> weights[kResults];
  };

  static_assert(Shape::BN == kPieceLines * Shape::WN, "BN must be 32 * WN");
  static_assert(sizeof(Storage) <= 32768, "the tile needs over 32 KB: lower WM or WN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const In in = wiring.in;
      if (in.q.first.is_near() && in.k.first.is_near() && in.v.first.is_near() &&
          wiring.cotangent.first.is_near()) {
        run_tile<true>(wiring, wiring.tile(i), storage, Seat<Shape>::of(worker));
      } else {
        run_tile<false>(wiring, wiring.tile(i), storage, Seat<Shape>::of(worker));
      }
    }
  }

 private:
  // Of the wiring's arrays 0 and 1.
  template <int Which, bool Near>
  struct Side {
    STEELKIT_CONST int kDim = Which ? In::kValueDim : In::kDim;
    using Depth = Columns<kDim, kDepthStep>;
    using Width = Columns<kDim, kSumStep, Shape::WN>;

    Kept<T, Depth, Shape::BK, Near> kept;
    WeightedSums<T, Width> sums = {};
    View<T> visited = {};

    STEELKIT_FUNC Side(View<T> rows) thread : kept({rows, {}}) {}

    STEELKIT_FUNC Scores<T> scores(int line) thread {
      Scores<T> found = {};
      kept.add_scores(found, DeviceLines<T, Depth, Near>{visited, {}, line});
      return found;
    }

    STEELKIT_FUNC void add(const thread Weights<T>& weights, int line, Seat<Shape> seat) thread {
      sums.add(weights, DeviceLines<T, Width, Near>{visited, Width::of(seat.member), line});
    }

    STEELKIT_FUNC void
    store(const thread Wiring& wiring, attn::KeptRows tile, Seat<Shape> seat) const thread {
      sums.template store<T>(Width::of(seat.member), tile.count - seat.top(), [&](int row) {
        return wiring.destination(Which, tile, seat.top() + row);
      });
    }
  };

  // What multiplies the visited arrays 0 and 1.
  struct Factors {
    Weights<T> slopes;
    Weights<T> probabilities;
  };

  template <bool Near>
  static STEELKIT_FUNC void
  run_tile(Wiring wiring, attn::KeptRows tile, threadgroup Storage& storage, Seat<Shape> seat) {
    const bool has_rows = seat.top() < tile.count;
    const int top = tile.first + lesser(seat.top(), tile.count - 1);
    Side<0, Near> first(wiring.kept(0, tile).from(top, 0));
    Side<1, Near> second(wiring.kept(1, tile).from(top, 0));

    // A query's statistics go with a row, or with a line if the keys are kept.
    PerRow<attn::Statistics> statistics = {};
    if (!Wiring::kForKeys) {
      each_row<T>([&](int row) {
        statistics.of(row) = wiring.statistics(wiring.place(tile, 0, seat.top() + row, 0));
      });
    }

    STEELKIT_ROLLED
    for (int pass = 0; pass < wiring.passes(); ++pass) {
      first.visited = wiring.visited(0, tile, pass);
      second.visited = wiring.visited(1, tile, pass);
      const auto blocks = wiring.blocks(tile, pass);

      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const attn::Block block = blocks.at(j);
        const int lines = lesser(first.visited.rows - block.first, Shape::BN);
        const int members = has_rows ? ceil_div(lines, kPieceLines) : 0; // that have work

        Factors factors = {};
        if (seat.member < members) {
          const int line = block.first + seat.member * kPieceLines;
          const Scores<T> qk = first.scores(line);
          const Scores<T> dp = second.scores(line);
          const auto place = [&](GridCell at) {
            return wiring.place(tile, pass, seat.top() + at.row, line + at.col);
          };
          Scores<T>::each([&](int i, GridCell at) {
            const attn::Weights found = wiring.weigh(
                qk.values[i], dp.values[i], place(at),
                Wiring::kForKeys ? wiring.statistics(place(at)) : statistics.of(at.row));
            factors.slopes.values[i] = T(found.slope);
            factors.probabilities.values[i] = T(found.probability);
          });
          if (!block.whole) {
            Scores<T>::each([&](int i, GridCell at) {
              if (!wiring.sees(place(at), line + at.col)) {
                factors.slopes.values[i] = factors.probabilities.values[i] = T(0);
              }
            });
          }
        }

        pass_round(factors, storage, seat);
        STEELKIT_ROLLED
        for (int member = 0; member < members; ++member) {
          const int line = block.first + member * kPieceLines;
          first.add(received(factors.slopes, storage, 0, seat, member), line, seat);
          if constexpr (Wiring::kForKeys) {
            second.add(received(factors.probabilities, storage, 1, seat, member), line, seat);
          }
        }
      }
    }

    first.store(wiring, tile, seat);
    if constexpr (Wiring::kForKeys) {
      second.store(wiring, tile, seat);
    }
  }

  static STEELKIT_FUNC void
  pass_round(const thread Factors& factors, threadgroup Storage& storage, Seat<Shape> seat) {
    if constexpr (kDivides) {
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      STEELKIT_UNROLL
      for (int which = 0; which < kResults; ++which) {
        Passed::put(storage.weights[which], seat, which ? factors.probabilities : factors.slopes);
      }
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    } else {
      keep_in_step();
    }
  }

  static STEELKIT_FUNC Weights<T> received(
      const thread Weights<T>& own, threadgroup Storage& storage, int which, Seat<Shape> seat,
      int member) {
    if constexpr (kDivides) {
      return Passed::get(storage.weights[which], seat, member);
    } else {
      return own;
    }
  }
};

} // namespace nax
} // namespace steelkit
