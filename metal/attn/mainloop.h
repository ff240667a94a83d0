// The steel layer's forward loop. Queries and sums stay in registers. For each block, the keys and
// then the values pass through one Panel, and the scores between them never leave the lanes.
//
// There is one body for all blocks. Edges branch inside the loads, and masks around one loop.
//
// Layout: rows and columns are shared out as in team.h.
// Bounds: reads are Panel's, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/attn/mma.h>
#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct SteelLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Own = Seat<Shape>;
  using Scores = Fragments<Own::kFragments>;
  using Results = Sums<Shape, In::kValueDim>;

  STEELKIT_CONST bool kHasExtra = In::kExtraDim > 0;
  STEELKIT_CONST int kExtraDim = kHasExtra ? In::kExtraDim : 8; // a type needs some width

  using Keys = Panel<T, Shape::BN, In::kDim, Shape::kThreads>;
  using ExtraKeys = Panel<T, Shape::BN, kExtraDim, Shape::kThreads>;
  using Values = Panel<T, Shape::BN, In::kValueDim, Shape::kThreads>;
  using Members = Exchange<Shape::WN, 1, Shape::kThreads>;
  using Ways = Exchange<Own::kWays, Shape::WN, Shape::kThreads>;

  STEELKIT_CONST int kStaged = greater(Keys::kSize + kHasExtra * ExtraKeys::kSize, Values::kSize);
  STEELKIT_CONST int kPosted = greater(Members::size(Own::kFragments), Ways::size(Results::kRun));

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  // Panels and exchanges take turns.
  struct alignas(16) Storage {
    float words[greater(kStaged * sizeof(T) / sizeof(float), kPosted)];
  };

  static_assert(sizeof(Storage) <= 32768, "a block of keys or values exceeds 32 KB: lower BN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    threadgroup T* staged = reinterpret_cast<threadgroup T*>(storage.words);
    const Keys keys = {staged};
    const ExtraKeys extra_keys = {staged + kHasExtra * Keys::kSize};
    const Values values = {staged};
    const Members members = {storage.words, worker.index()};
    const Own seat = Own::of(worker);

    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      const Place row = wiring.place(tile, seat.row);
      const bool exists = seat.row < tile.count;
      const Kept<T, Shape, In::kDim> q(
          head_of(wiring.in.q, row.batch, row.head), row.query, exists, seat);
      const Kept<T, Shape, kExtraDim> q_extra(
          head_of(wiring.in.q_extra, row.batch, row.head), row.query, kHasExtra && exists, seat);
      const auto k = head_of(wiring.in.k, tile.batch, tile.kv_head);
      const auto k_extra = head_of(wiring.in.k_extra, tile.batch, tile.kv_head);
      const auto v = head_of(wiring.in.v, tile.batch, tile.kv_head);

      Softmax softmax;
      Results sums;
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
          scores = added_up(members, scores);
        }

        synchronize();
        values.load(v, block.first, worker.index());
        sums.scale(weigh(wiring, row, block, seat, scores, softmax));
        synchronize();
        sums.add(scores, values, seat);
      }

      softmax.total = sum_of_row(softmax.total);
      if (Own::kWays > 1) {
        merge({storage.words, worker.index()}, wiring.factor(), softmax, sums);
      }
      if (exists && seat.way == 0) {
        sums.scale(wiring.close(tile, row, softmax, seat.leads()));
        sums.store(wiring.destination(tile, row), seat);
      }
    }
  }

 private:
  // Turns products into weights. Returns what the earlier sums are to be multiplied by.
  static STEELKIT_FUNC float weigh(
      const thread Wiring& wiring, Place row, Block block, Own seat, thread Scores& scores,
      thread Softmax& softmax) {
    constexpr int kCount = 2 * Own::kFragments;
    STEELKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores.set(i, wiring.score(scores.get(i), row, block.first + seat.line(i)));
    }
    if (!block.whole) {
      STEELKIT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        scores.set(i, wiring.sees(row, block.first + seat.line(i)) ? scores.get(i) : hidden());
      }
    }

    float highest = scores.get(0);
    STEELKIT_UNROLL
    for (int i = 1; i < kCount; ++i) {
      highest = metal::fmax(highest, scores.get(i));
    }
    const float decay = softmax.lift(highest_in_row(highest), wiring.factor());
    STEELKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores.set(i, softmax.admit(scores.get(i), wiring.factor()));
    }
    return decay;
  }

  // Makes one softmax, and one set of sums, of those of a strip's teams.
  static STEELKIT_FUNC void
  merge(Ways ways, float factor, thread Softmax& softmax, thread Results& sums) {
    synchronize();
    ways.post(0, softmax.peak);
    ways.post(1, softmax.total);
    synchronize();

    Softmax all;
    STEELKIT_ROLLED
    for (int way = 0; way < Own::kWays; ++way) {
      const Softmax other = {ways.posted(0, way), ways.posted(1, way)};
      all.lift(other.peak, factor);
      all.total += other.total * all.relative(other.peak, factor);
    }
    sums.scale(all.relative(softmax.peak, factor));
    softmax = all;

    STEELKIT_UNROLL
    for (int step = 0; step < Results::S::kCount; ++step) {
      sums.steps[step] = added_up(ways, sums.steps[step]);
    }
  }

  template <typename Peers, int N>
  static STEELKIT_FUNC Fragments<N> added_up(Peers peers, Fragments<N> own) {
    synchronize();
    peers.post(own);
    synchronize();
    return peers.template sum<N>();
  }
};

} // namespace attn
} // namespace steelkit
