// The steel layer's FlashAttention-2 forward loop. For each block, K and then V pass through the
// same threadgroup memory, while S and P stay in registers. softmax.h defines the notation.
//
// One loop body serves all blocks. The loads handle the edges, and only partial blocks are masked.
//
// Layout: as in partition.h.
// Bounds: SharedTile clamps the reads, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/accumulator.h>
#include <steelkit/attn/inputs.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct SteelLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Coord = ThreadCoord<Shape>;
  using Scores = typename Accumulator<Wiring>::Scores;

  using Keys = SharedTile<T, Shape::BN, In::kDim, Shape::kThreads>;
  using ExtraKeys = SharedTile<T, Shape::BN, In::kExtraWidth, Shape::kThreads>;
  using Values = SharedTile<T, Shape::BN, In::kValueDim, Shape::kThreads>;
  using DimExchange = Exchange<Shape::WN, 1, Shape::kThreads>;

  // K, the exchange and V use the same memory, one after another.
  STEELKIT_CONST int kStaged =
      greater(Keys::kSize + In::kHasExtra * ExtraKeys::kSize, Values::kSize);
  STEELKIT_CONST int kWords =
      greater(kStaged * sizeof(T) / 4, DimExchange::size(Coord::kFragments));

  using Inputs = TileInputs<Wiring, kThreadgroupBytes - 4 * kWords>;

  static_assert(Coord::kKeySlices == 1, "BM must be 8 * WM");

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct alignas(16) Storage {
    float words[kWords];
    typename Inputs::Storage queries;
  };

  static_assert(sizeof(Storage) <= 32768, "a block of keys or values exceeds 32 KB: lower BN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    threadgroup T* staged = reinterpret_cast<threadgroup T*>(storage.words);
    const Keys keys = {staged};
    const ExtraKeys extra_keys = {staged + In::kHasExtra * Keys::kSize};
    const Values values = {staged};
    const DimExchange dim_exchange = {storage.words, worker.index()};
    const Coord coord = Coord::of(worker);

    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      const auto row = wiring.indices(tile, coord.row);
      const Inputs in(wiring, tile, row, coord, storage.queries, worker.index());

      Accumulator<Wiring> acc;
      const auto blocks = wiring.blocks(tile);
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        synchronize();
        keys.load(in.k, block.first, worker.index());
        if (In::kHasExtra) {
          extra_keys.load(in.k_extra, block.first, worker.index());
        }
        synchronize();

        // S = Q K^T
        Scores scores = Scores::zeros();
        in.q.multiply(keys, coord, scores);
        if (In::kHasExtra) {
          in.q_extra.multiply(extra_keys, coord, scores);
        }
        if (Shape::WN > 1) {
          scores = dim_exchange.all_reduce(scores);
        }

        synchronize();
        values.load(in.v, block.first, worker.index());
        // S = mask(score_mod(S))
        acc.apply_mods(wiring, row, block, coord, scores);
        // m' = max(m, rowmax S),  P = exp(S - m'),  l = exp(m - m') l + rowsum P
        acc.softmax_step(scores, wiring.softmax_scale());
        synchronize();
        // O = exp(m - m') O + P V. The softmax step has already rescaled O.
        acc.o.multiply_add(scores, values, coord);
      }

      // O = O / l
      acc.softmax.row_sum = Fragment::RowLanes::sum(acc.softmax.row_sum);
      acc.store(wiring, tile, row, coord);
    }
  }
};

} // namespace attn
} // namespace steelkit
