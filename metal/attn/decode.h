// The steel layer's loop for a few queries over many keys. The wiring packs a group's heads into
// one tile. Few rows share a line of K or V, so nothing is staged: each team takes eight keys of a
// block straight from device memory, and keeps its own softmax. The teams are merged at the end.
//
// Layout: as in team.h from eight rows on, and as in vector.h below that.
// Bounds: reads are Burst's, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/accumulator.h>
#include <steelkit/attn/vector.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct MatrixDecodeLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Own = Seat<Shape>;
  using Out = Accumulator<Wiring>;
  using Scores = typename Out::Scores;
  using Results = typename Out::Results;
  using Members = Exchange<Shape::WN, 1, Shape::kThreads>;
  using Ways = Exchange<Own::kWays, Shape::WN, Shape::kThreads>;

  STEELKIT_CONST bool kHasExtra = In::kExtraDim > 0;
  STEELKIT_CONST int kExtraDim = kHasExtra ? In::kExtraDim : 8; // a type needs some width
  STEELKIT_CONST int kPosted = greater(4, greater(Members::size(1), Ways::size(Results::kRun)));

  using Queries = Kept<T, Shape, In::kDim, kThreadgroupBytes - 4 * kPosted>;

  static_assert(Own::kFragments == 1, "BN must be 8 keys for each team of a strip");

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct alignas(16) Storage {
    float posted[kPosted];
    typename Queries::Slots queries;
  };

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    const Members members = {storage.posted, worker.index()};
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

      Out out;
      const auto blocks = wiring.blocks(tile);
      // V is in flight while K is multiplied, and the next K while V is.
      decltype(q.fetch(k, 0, seat)) keys = {};
      if (blocks.begin < blocks.end) {
        keys = q.fetch(k, blocks.at(blocks.begin).first, seat);
      }
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        auto values = Results::fetch(v, block.first, seat);
        q.reread();

        Scores scores = Scores::zeros();
        q.multiply_fetched(keys, seat, scores);
        if (kHasExtra) {
          q_extra.multiply_fetched(q_extra.fetch(k_extra, block.first, seat), seat, scores);
        }
        if (j + 1 < blocks.end) {
          keys = q.fetch(k, blocks.at(j + 1).first, seat);
        }
        if (Shape::WN > 1) {
          scores = members.added_up(scores);
        }
        out.score(wiring, row, block, seat, scores);
        if (is_unseen(scores, worker.lane)) {
          values = {};
        }
        out.weigh(scores, wiring.factor());
        out.sums.add_fetched(scores, values, seat);
      }

      out.softmax.total = sum_of_row(out.softmax.total);
      if (Own::kWays > 1) {
        merge({storage.posted, worker.index()}, wiring.factor(), seat, out);
      }
      if (seat.way == 0) {
        out.store(wiring, tile, row, seat);
      }
    }
  }

 private:
  // Whether no row sees the key whose values this lane holds. Such a slot of a cache may hold NaN,
  // which a weight of zero would not hide.
  static STEELKIT_FUNC bool is_unseen(thread Scores& scores, int lane) {
    constexpr uint kFirstColumn = 0x00550055; // the lanes that hold a fragment's columns 0 and 1
    const uint left = votes(scores.get(0) != hidden()), right = votes(scores.get(1) != hidden());
    const int key = Fragment::row(lane);
    return ((key % 2 ? right : left) & kFirstColumn << (2 * (key & 4) + key / 2 % 2)) == 0;
  }

  // Gives a strip's first team the softmax and the sums of all its teams.
  static STEELKIT_FUNC void merge(Ways ways, float factor, Own seat, thread Out& out) {
    synchronize();
    ways.post(0, out.softmax.peak);
    ways.post(1, out.softmax.total);
    synchronize();

    Softmax all;
    STEELKIT_ROLLED
    for (int way = 0; way < Own::kWays; ++way) {
      const Softmax other = {ways.posted(0, way), ways.posted(1, way)};
      all.lift(other.peak, factor);
      all.total += other.total * all.relative(other.peak, factor);
    }
    out.sums.scale(all.relative(out.softmax.peak, factor));
    out.softmax = all;

    STEELKIT_UNROLL
    for (int step = 0; step < Results::S::kCount; ++step) {
      synchronize();
      ways.post(out.sums.steps[step]);
      synchronize();
      if (seat.way == 0) {
        out.sums.steps[step] = ways.template sum<Results::kRun>();
      }
    }
  }
};

template <typename Wiring>
using DecodeLoop = metal::conditional_t<
    (Wiring::Shape::BM < Fragment::kSize), VectorLoop<Wiring>, MatrixDecodeLoop<Wiring>>;

} // namespace attn
} // namespace steelkit
