// The steel layer's backward loop, for dQ or for dK and dV. Each block of the two visited arrays is
// staged once, and serves both its products.
//
// Layout: rows and columns are shared out as in team.h, and a block as in Panel.
// Bounds: reads are Panel's, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/mma.h>
#include <steelkit/kernels/attention_backward.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct SteelBackwardLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Own = Seat<Shape>;
  using Scores = Fragments<Own::kFragments>;
  using First = Panel<T, Shape::BN, In::kDim, Shape::kThreads>;
  using Second = Panel<T, Shape::BN, In::kValueDim, Shape::kThreads>;
  using Members = Exchange<Shape::WN, 1, Shape::kThreads>;

  static_assert(Own::kWays == 1, "BM must be 8 * WM");

  struct alignas(16) Visited {
    T first[First::kSize];
    T second[Second::kSize];
    Statistics queries[Wiring::kForKeys ? Shape::BN : 1];
    float posted[greater(1, Members::size(Own::kFragments))];
  };

  STEELKIT_CONST int kRoom = (kThreadgroupBytes - 16 - int(sizeof(Visited))) / 2;
  using KeptFirst = Kept<T, Shape, In::kDim, kRoom>;
  using KeptSecond = Kept<T, Shape, In::kValueDim, kRoom>;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    Visited visited;
    typename KeptFirst::Slots first;
    typename KeptSecond::Slots second;
  };

  static_assert(sizeof(Storage) <= 32768, "the visited blocks exceed 32 KB: lower BN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    const First first = {storage.visited.first};
    const Second second = {storage.visited.second};
    const Members members = {storage.visited.posted, worker.index()};
    const Own seat = Own::of(worker);

    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const KeptRows tile = wiring.tile(i);
      const int row = tile.first + lesser(seat.row, tile.count - 1);
      KeptFirst kept_first;
      KeptSecond kept_second;
      kept_first.load(wiring.kept(0, tile), row, seat);
      kept_second.load(wiring.kept(1, tile), row, seat);
      kept_first.park(storage.first, worker.index());
      kept_second.park(storage.second, worker.index());
      Statistics of_query = {};
      if (!Wiring::kForKeys) {
        of_query = wiring.statistics(wiring.place(tile, 0, seat.row, 0));
      }

      Sums<Shape, In::kDim> first_sums;
      Sums<Shape, In::kValueDim> second_sums;
      for (int pass = 0; pass < wiring.passes(); ++pass) {
        const View<T> visited[2] = {wiring.visited(0, tile, pass), wiring.visited(1, tile, pass)};
        const auto blocks = wiring.blocks(tile, pass);
        for (int j = blocks.begin; j < blocks.end; ++j) {
          const Block block = blocks.at(j);
          synchronize();
          first.load(visited[0], block.first, worker.index());
          second.load(visited[1], block.first, worker.index());
          if (Wiring::kForKeys && worker.index() < Shape::BN) {
            const Place query = wiring.place(tile, pass, 0, block.first + worker.index());
            storage.visited.queries[worker.index()] = wiring.statistics(query);
          }
          synchronize();

          Scores qk = Scores::zeros();
          Scores dp = Scores::zeros();
          kept_first.multiply(first, seat, qk);
          kept_second.multiply(second, seat, dp);
          if (Shape::WN > 1) {
            members.post(qk);
            synchronize();
            qk = members.template sum<Own::kFragments>();
            dp = members.added_up(dp);
          }

          Scores probabilities;
          Scores slopes;
          STEELKIT_UNROLL
          for (int n = 0; n < 2 * Own::kFragments; ++n) {
            const Place at = wiring.place(tile, pass, seat.row, block.first + seat.line(n));
            if (Wiring::kForKeys) {
              of_query = storage.visited.queries[seat.line(n)];
            }
            const Weights weights = wiring.weigh(qk.get(n), dp.get(n), at, of_query);
            probabilities.set(n, weights.probability);
            slopes.set(n, weights.slope);
          }
          if (!block.whole) {
            STEELKIT_UNROLL
            for (int n = 0; n < 2 * Own::kFragments; ++n) {
              const int line = block.first + seat.line(n);
              const bool seen = wiring.sees(wiring.place(tile, pass, seat.row, line), line);
              probabilities.set(n, seen ? probabilities.get(n) : 0);
              slopes.set(n, seen ? slopes.get(n) : 0);
            }
          }

          first_sums.add(slopes, first, seat);
          if (Wiring::kForKeys) {
            second_sums.add(probabilities, second, seat);
          }
        }
      }

      if (seat.row < tile.count) {
        first_sums.store(wiring.destination(0, tile, seat.row), seat);
        if (Wiring::kForKeys) {
          second_sums.store(wiring.destination(1, tile, seat.row), seat);
        }
      }
    }
  }
};

} // namespace attn
} // namespace steelkit
