// The steel layer's decoding loop, for a few queries over many keys. The wiring packs the query
// heads that share K and V into one tile. So few rows reuse a key that staging it would not pay:
// each key slice reads eight keys of a block straight from device memory, and keeps its own m, l
// and O. The slices are merged at the end.
//
// Layout: as in partition.h for tiles of eight rows or more, and as in vector.h for smaller ones.
// Bounds: reads are Prefetch's, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/accumulator.h>
#include <steelkit/attn/inputs.h>
#include <steelkit/attn/vector.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct MatrixDecodeLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using Coord = ThreadCoord<Shape>;
  using Acc = Accumulator<Wiring>;
  using Scores = typename Acc::Scores;
  using Output = typename Acc::Output;
  using DimExchange = Exchange<Shape::WN, 1, Shape::kThreads>;
  using KeyExchange = Exchange<Coord::kKeySlices, Shape::WN, Shape::kThreads>;

  STEELKIT_CONST int kWords =
      greater(4, greater(DimExchange::size(1), KeyExchange::size(Output::kRun)));

  using Inputs = TileInputs<Wiring, kThreadgroupBytes - 4 * kWords>;

  static_assert(Coord::kFragments == 1, "BN must be 8 keys for each key slice");

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct alignas(16) Storage {
    float words[kWords];
    typename Inputs::Storage queries;
  };

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    const DimExchange dim_exchange = {storage.words, worker.index()};
    const Coord coord = Coord::of(worker);

    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      const auto row = wiring.indices(tile, coord.row);
      const Inputs in(wiring, tile, row, coord, storage.queries, worker.index());

      Acc acc;
      const auto blocks = wiring.blocks(tile);
      // The loads of V overlap Q K^T, and the loads of the next K overlap the softmax and P V.
      decltype(in.q.fetch(in.k, 0, coord)) keys = {};
      if (blocks.begin < blocks.end) {
        keys = in.q.fetch(in.k, blocks.at(blocks.begin).first, coord);
      }
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        auto values = Output::fetch(in.v, block.first, coord);
        in.q.keep_spilled();

        // S = Q K^T
        Scores scores = Scores::zeros();
        in.q.multiply_fetched(keys, coord, scores);
        if (In::kHasExtra) {
          const auto more = in.q_extra.fetch(in.k_extra, block.first, coord);
          in.q_extra.multiply_fetched(more, coord, scores);
        }
        if (j + 1 < blocks.end) {
          keys = in.q.fetch(in.k, blocks.at(j + 1).first, coord);
        }
        if (Shape::WN > 1) {
          scores = dim_exchange.all_reduce(scores);
        }

        // S = mask(score_mod(S))
        acc.apply_mods(wiring, row, block, coord, scores);
        if (is_masked_key(scores, worker.lane)) {
          values = {};
        }
        // m' = max(m, rowmax S),  P = exp(S - m'),  l = exp(m - m') l + rowsum P
        acc.softmax_step(scores, wiring.softmax_scale());
        // O = exp(m - m') O + P V. The softmax step has already rescaled O.
        acc.o.multiply_add_fetched(scores, values, coord);
      }

      // O = O / l, over all the key slices
      acc.softmax.row_sum = Fragment::RowLanes::sum(acc.softmax.row_sum);
      if (Coord::kKeySlices > 1) {
        merge_key_slices({storage.words, worker.index()}, wiring.softmax_scale(), coord, acc);
      }
      if (coord.key_slice == 0) {
        acc.store(wiring, tile, row, coord);
      }
    }
  }

 private:
  // Whether every row masks the key whose values this lane holds. An unused slot of a cache may
  // hold NaN, and P = 0 would not cancel that.
  static STEELKIT_FUNC bool is_masked_key(thread Scores& scores, int lane) {
    constexpr uint kFirstColumn = 0x00550055; // the lanes that hold a fragment's columns 0 and 1
    const uint left = ballot(scores.get(0) != neg_inf());
    const uint right = ballot(scores.get(1) != neg_inf());
    const int key = Fragment::row(lane);
    return ((key % 2 ? right : left) & kFirstColumn << (2 * (key & 4) + key / 2 % 2)) == 0;
  }

  // Leaves the result with key slice 0. Over the slices s:
  //   m = max m_s,  l = sum exp(m_s - m) l_s,  O = sum exp(m_s - m) O_s
  static STEELKIT_FUNC void
  merge_key_slices(KeyExchange exchange, float scale, Coord coord, thread Acc& acc) {
    synchronize();
    exchange.put(0, acc.softmax.row_max);
    exchange.put(1, acc.softmax.row_sum);
    synchronize();

    Softmax merged;
    STEELKIT_ROLLED
    for (int key_slice = 0; key_slice < Coord::kKeySlices; ++key_slice) {
      const Softmax other = {exchange.get(0, key_slice), exchange.get(1, key_slice)};
      merged.update_max(other.row_max, scale);
      merged.row_sum += other.row_sum * merged.shifted_exp(other.row_max, scale);
    }
    acc.o.scale(merged.shifted_exp(acc.softmax.row_max, scale));
    acc.softmax = merged;

    STEELKIT_UNROLL
    for (int step = 0; step < Output::S::kCount; ++step) {
      synchronize();
      exchange.put(acc.o.steps[step]);
      synchronize();
      if (coord.key_slice == 0) {
        acc.o.steps[step] = exchange.template sum<Output::kRun>();
      }
    }
  }
};

template <typename Wiring>
using DecodeLoop = metal::conditional_t<
    (Wiring::Shape::BM < Fragment::kSize), VectorLoop<Wiring>, MatrixDecodeLoop<Wiring>>;

} // namespace attn
} // namespace steelkit
