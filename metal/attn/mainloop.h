// The steel layer's forward loop. For each block, the keys and then the values pass through one
// Panel, and the scores between them never leave the lanes.
//
// There is one body for all blocks. Edges branch inside the loads, and masks around one loop.
//
// Layout: rows and columns are shared out as in team.h.
// Bounds: reads are Panel's, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/accumulator.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct SteelLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Own = Seat<Shape>;
  using Scores = typename Accumulator<Wiring>::Scores;

  STEELKIT_CONST bool kHasExtra = In::kExtraDim > 0;
  STEELKIT_CONST int kExtraDim = kHasExtra ? In::kExtraDim : 8; // a type needs some width

  using Keys = Panel<T, Shape::BN, In::kDim, Shape::kThreads>;
  using ExtraKeys = Panel<T, Shape::BN, kExtraDim, Shape::kThreads>;
  using Values = Panel<T, Shape::BN, In::kValueDim, Shape::kThreads>;
  using Members = Exchange<Shape::WN, 1, Shape::kThreads>;

  // Panels and the exchange take turns.
  STEELKIT_CONST int kStaged = greater(Keys::kSize + kHasExtra * ExtraKeys::kSize, Values::kSize);
  STEELKIT_CONST int kWords = greater(kStaged * sizeof(T) / 4, Members::size(Own::kFragments));

  using Queries = Kept<T, Shape, In::kDim, kThreadgroupBytes - 4 * kWords>;

  static_assert(Own::kWays == 1, "BM must be 8 * WM");

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct alignas(16) Storage {
    float words[kWords];
    typename Queries::Slots queries;
  };

  static_assert(sizeof(Storage) <= 32768, "a block of keys or values exceeds 32 KB: lower BN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    threadgroup T* staged = reinterpret_cast<threadgroup T*>(storage.words);
    const Keys keys = {staged};
    const ExtraKeys extra_keys = {staged + kHasExtra * Keys::kSize};
    const Values values = {staged};
    const Members members = {storage.words, worker.index()};
    const Own seat = Own::of(worker);

    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      const Place row = wiring.place(tile, seat.row);
      Queries q;
      q.load(head_of(wiring.in.q, row.batch, row.head), row.query, seat);
      q.park(storage.queries, worker.index());
      Kept<T, Shape, kExtraDim> q_extra;
      if (kHasExtra) {
        q_extra.load(head_of(wiring.in.q_extra, row.batch, row.head), row.query, seat);
      }
      const auto k = head_of(wiring.in.k, tile.batch, tile.kv_head);
      const auto k_extra = head_of(wiring.in.k_extra, tile.batch, tile.kv_head);
      const auto v = head_of(wiring.in.v, tile.batch, tile.kv_head);

      Accumulator<Wiring> out;
      const auto blocks = wiring.blocks(tile);
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        synchronize();
        keys.load(k, block.first, worker.index());
        if (kHasExtra) {
          extra_keys.load(k_extra, block.first, worker.index());
        }
        synchronize();

        Scores scores = Scores::zeros();
        q.multiply(keys, seat, scores);
        if (kHasExtra) {
          q_extra.multiply(extra_keys, seat, scores);
        }
        if (Shape::WN > 1) {
          scores = members.added_up(scores);
        }

        synchronize();
        values.load(v, block.first, worker.index());
        out.score(wiring, row, block, seat, scores);
        out.weigh(scores, wiring.factor());
        synchronize();
        out.sums.add(scores, values, seat);
      }

      out.softmax.total = sum_of_row(out.softmax.total);
      out.store(wiring, tile, row, seat);
    }
  }
};

} // namespace attn
} // namespace steelkit
