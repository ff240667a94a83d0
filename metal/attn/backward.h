// The steel layer's backward loop, for dQ or for dK and dV. kernels/attention_backward.h defines
// the notation. Each streamed block is staged once, and serves both of its products.
//
// Layout: as in partition.h.
// Bounds: SharedTile clamps the reads, and only the tile's rows are written.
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
  using Coord = ThreadCoord<Shape>;
  using Scores = Fragments<Coord::kFragments>;
  using Streamed0 = SharedTile<T, Shape::BN, In::kDim, Shape::kThreads>;
  using Streamed1 = SharedTile<T, Shape::BN, In::kValueDim, Shape::kThreads>;
  using DimExchange = Exchange<Shape::WN, 1, Shape::kThreads>;

  static_assert(Coord::kKeySlices == 1, "BM must be 8 * WM");

  struct alignas(16) BlockStorage {
    T streamed0[Streamed0::kSize];
    T streamed1[Streamed1::kSize];
    RowStats row_stats[Wiring::kForKeys ? Shape::BN : 1];
    float exchange[greater(1, DimExchange::size(Coord::kFragments))];
  };

  STEELKIT_CONST int kFreeBytes = (kThreadgroupBytes - 16 - int(sizeof(BlockStorage))) / 2;
  using Resident0 = ResidentTile<T, Shape, In::kDim, kFreeBytes>;
  using Resident1 = ResidentTile<T, Shape, In::kValueDim, kFreeBytes>;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    BlockStorage block;
    typename Resident0::Storage resident0;
    typename Resident1::Storage resident1;
  };

  static_assert(sizeof(Storage) <= 32768, "the streamed blocks exceed 32 KB: lower BN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    const Streamed0 streamed0 = {storage.block.streamed0}; // K, or Q
    const Streamed1 streamed1 = {storage.block.streamed1}; // V, or dO
    const DimExchange dim_exchange = {storage.block.exchange, worker.index()};
    const Coord coord = Coord::of(worker);

    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const BackwardTile tile = wiring.tile(i);
      const int row = tile.first + lesser(coord.row, tile.count - 1);
      Resident0 resident0; // Q, or K
      Resident1 resident1; // dO, or V
      resident0.load(wiring.resident(0, tile), row, coord);
      resident1.load(wiring.resident(1, tile), row, coord);
      resident0.spill(storage.resident0, worker.index());
      resident1.spill(storage.resident1, worker.index());
      RowStats stats = {};
      if (!Wiring::kForKeys) {
        stats = wiring.row_stats(wiring.indices(tile, 0, coord.row, 0));
      }

      OutputTile<Shape, In::kDim> grad0; // dQ, or dK
      OutputTile<Shape, In::kValueDim> grad1; // dV
      for (int pass = 0; pass < wiring.passes(); ++pass) {
        const View<T> sources[2] = {wiring.streamed(0, tile, pass), wiring.streamed(1, tile, pass)};
        const auto blocks = wiring.blocks(tile, pass);
        for (int j = blocks.begin; j < blocks.end; ++j) {
          const Block block = blocks.at(j);
          synchronize();
          streamed0.load(sources[0], block.first, worker.index());
          streamed1.load(sources[1], block.first, worker.index());
          if (Wiring::kForKeys && worker.index() < Shape::BN) {
            const Indices query = wiring.indices(tile, pass, 0, block.first + worker.index());
            storage.block.row_stats[worker.index()] = wiring.row_stats(query);
          }
          synchronize();

          // S = Q K^T,  dP = dO V^T
          Scores s = Scores::zeros();
          Scores dp = Scores::zeros();
          resident0.multiply(streamed0, coord, s);
          resident1.multiply(streamed1, coord, dp);
          if (Shape::WN > 1) {
            // all_reduce(s), without its first barrier: the loads have just passed one.
            dim_exchange.put(s);
            synchronize();
            s = dim_exchange.template sum<Coord::kFragments>();
            dp = dim_exchange.all_reduce(dp);
          }

          // P = exp(S - lse),  dS = P * (dP - delta)
          Scores p;
          Scores ds;
          STEELKIT_UNROLL
          for (int n = 0; n < 2 * Coord::kFragments; ++n) {
            const Indices at =
                wiring.indices(tile, pass, coord.row, block.first + coord.score_col(n));
            if (Wiring::kForKeys) {
              stats = storage.block.row_stats[coord.score_col(n)];
            }
            const ScoreGrads grads = wiring.softmax_backward(s.get(n), dp.get(n), at, stats);
            p.set(n, grads.p);
            ds.set(n, grads.ds);
          }
          if (!block.is_full) {
            STEELKIT_UNROLL
            for (int n = 0; n < 2 * Coord::kFragments; ++n) {
              const int col = block.first + coord.score_col(n);
              const bool seen = wiring.sees(wiring.indices(tile, pass, coord.row, col), col);
              p.set(n, seen ? p.get(n) : 0);
              ds.set(n, seen ? ds.get(n) : 0);
            }
          }

          // dQ += dS K, or else dK += dS^T Q and dV += P^T dO
          grad0.multiply_add(ds, streamed0, coord);
          if (Wiring::kForKeys) {
            grad1.multiply_add(p, streamed1, coord);
          }
        }
      }

      if (coord.row < tile.count) {
        grad0.store(wiring.destination(0, tile, coord.row), coord);
        if (Wiring::kForKeys) {
          grad1.store(wiring.destination(1, tile, coord.row), coord);
        }
      }
    }
  }
};

} // namespace attn
} // namespace steelkit
