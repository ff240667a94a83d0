// The hopper layer for attention's gradients, as kernels/attention_backward.h sets them out.
//
// Each of the producer's teams brings one kept array and one visited one. The consumers fall out
// of step by themselves, and each weighs a block while the other multiplies.
#pragma once

#include <steelkit/hopper/attn/loader.h>
#include <steelkit/hopper/attn/mma.h>
#include <steelkit/hopper/attn/schedule.h>
#include <steelkit/kernels/attention_backward.h>

namespace steelkit::hopper {

template <typename Wiring, int TeamWarps>
struct BackwardLoop {
  using Team = hopper::Team<TeamWarps>;
  using Operands = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename Operands::Element;

  STEELKIT_CONST bool kForKeys = Wiring::kForKeys;
  STEELKIT_CONST int kConsumerWarps = Shape::WM * Shape::WN;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + 2 * Team::kThreads;

  template <int Which>
  STEELKIT_CONST int kDim = Which ? Operands::kValueDim : Operands::kDim;
  template <int Which>
  STEELKIT_CONST int kShare = Seat<Shape>::share(kDim<Which>);

  // Array 1's panels follow array 0's.
  template <int Which>
  using Kept = Panels<Shape::BM, kDim<Which>>;
  template <int Which>
  using Visited = Panels<Shape::BN, kDim<Which>, Shape::WN * kShare<Which>>;

  STEELKIT_CONST int kKeptBytes = Kept<0>::kBytes + Kept<1>::kBytes;
  STEELKIT_CONST int kVisitedBytes = Visited<0>::kBytes + Visited<1>::kBytes;
  STEELKIT_CONST int kRecorded = kForKeys ? Shape::BN : 1; // a block's queries have statistics
  STEELKIT_CONST int kStageBytes = kVisitedBytes + kRecorded * sizeof(attn::Statistics);
  STEELKIT_CONST int kTiles = 2 * kKeptBytes + 3 * kStageBytes <= kBlockBytes ? 2 : 1;
  STEELKIT_CONST int kStages = lesser(4, (kBlockBytes - kTiles * kKeptBytes) / kStageBytes);

  static_assert(kShare<0> <= 256 && kShare<1> <= 256, "too many columns of sums: raise WN");
  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BN");

  struct Storage {
    char kept[kTiles][kKeptBytes];
    char visited[kStages][kVisitedBytes];
    TensorMap drafts[2][2];
    attn::Statistics statistics[kStages][kRecorded];
    typename Ring<kTiles>::Barriers of_kept;
    typename Ring<kStages>::Barriers of_visited;
  };

  // `maps` is device scratch of 4 x 128 bytes for each threadgroup.
  static STEELKIT_FUNC void run(const Wiring& wiring, Storage& storage, Worker worker, void* maps) {
    BackwardLoop loop = {
        wiring, storage, {storage.kept, storage.of_kept}, {storage.visited, storage.of_visited}};
    if (worker.simdgroup == 0) {
      loop.kept.init(worker.lane, 2 * Team::kWarps, kConsumerWarps);
      loop.visited.init(worker.lane, 2 * Team::kWarps, kConsumerWarps * (kForKeys ? kLanes : 1));
    }
    __syncthreads();

    if (const int warp = worker.simdgroup - kConsumerWarps; warp >= 0) {
      set_registers<kThreads, 40>();
      TensorMap* own = static_cast<TensorMap*>(maps) + 4 * worker.group;
      const Team team = {warp % Team::kWarps, worker.lane};
      warp < Team::kWarps ? loop.bring<0>(worker, team, own, storage.drafts[0])
                          : loop.bring<1>(worker, team, own + 2, storage.drafts[1]);
    } else {
      set_registers<kThreads, 232>();
      const Seat<Shape> seat = {worker.simdgroup, worker.lane};
      for_own_tiles(wiring, worker, [&](attn::KeptRows tile) { loop.consume(tile, seat); });
    }
  }

  const Wiring& wiring;
  Storage& storage;
  Slots<kTiles, kKeptBytes> kept;
  Slots<kStages, kVisitedBytes> visited;

 private:
  using Scores = WarpgroupMMA<T, Shape::BN>;

  template <int Which>
  STEELKIT_FUNC void bring(Worker worker, Team team, TensorMap* maps, TensorMap (&drafts)[2]) {
    const attn::Heads<T> arrays[2] = {
        wiring.array(Which, kForKeys), wiring.array(Which, !kForKeys)};
    const Feed<T, Kept<Which>, attn::Heads<T>, Team, 0> rows = {arrays[0], maps[0]};
    const Feed<T, Visited<Which>, attn::Heads<T>, Team, 1> lines = {arrays[1], maps[1]};
    rows.prepare(drafts, team);
    lines.prepare(drafts, team);

    for_own_tiles(wiring, worker, [&](attn::KeptRows tile) {
      kept.fill(team, [&](uint to, Barrier full) {
        rows.load(wiring.kept(Which, tile), tile.first, to + Which * Kept<0>::kBytes, full, team);
      });
      for_blocks(tile, [&](int pass, attn::Block block) {
        visited.fill(team, [&](uint to, Barrier full) {
          to += Which * Visited<0>::kBytes;
          lines.load(wiring.visited(Which, tile, pass), block.first, to, full, team);
          STEELKIT_ROLLED
          for (int i = team.index(); kForKeys && Which && i < Shape::BN; i += Team::kThreads) {
            const attn::Place at = wiring.place(tile, pass, 0, block.first + i);
            storage.statistics[visited.stage][i] = wiring.statistics(at);
          }
        });
      });
    });
  }

  template <typename Body>
  STEELKIT_FUNC void for_blocks(attn::KeptRows tile, Body body) const {
    STEELKIT_ROLLED
    for (int pass = 0; pass < wiring.passes(); ++pass) {
      const auto blocks = wiring.blocks(tile, pass);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        body(pass, blocks.at(j));
      }
    }
  }

  STEELKIT_FUNC void consume(attn::KeptRows tile, Seat<Shape> seat) {
    WarpgroupMMA<T, kShare<0>> first;
    WarpgroupMMA<T, kShare<1>> second;
    attn::Statistics own[2] = {};
    STEELKIT_UNROLL
    for (int half = 0; half < 2 && !kForKeys; ++half) {
      own[half] = wiring.statistics(wiring.place(tile, 0, seat.row(half), 0));
    }
    kept.wait_full();

    for_blocks(tile, [&](int pass, attn::Block block) {
      Scores scores = Scores::unset(), slopes = Scores::unset();
      visited.wait_full();
      issue_products<0>(scores, seat);
      issue_products<1>(slopes, seat);
      slopes.template wait<0>();
      scores.pin();

      const auto place = [&](int i) {
        return wiring.place(tile, pass, seat.row(half_of(i)), block.first + col_of(i, seat.lane));
      };
      STEELKIT_UNROLL
      for (int i = 0; i < Shape::BN / 2; ++i) {
        const attn::Statistics row =
            kForKeys ? storage.statistics[visited.stage][col_of(i, seat.lane)] : own[half_of(i)];
        const attn::Weights weights = wiring.weigh(scores.sums[i], slopes.sums[i], place(i), row);
        scores.sums[i] = weights.probability;
        slopes.sums[i] = weights.slope;
      }
      if (!block.whole) {
        STEELKIT_UNROLL
        for (int i = 0; i < Shape::BN / 2; ++i) {
          const bool seen = wiring.sees(place(i), block.first + col_of(i, seat.lane));
          scores.sums[i] = seen ? scores.sums[i] : 0;
          slopes.sums[i] = seen ? slopes.sums[i] : 0;
        }
      }

      issue_sums<0>(first, slopes, seat);
      if constexpr (kForKeys) {
        issue_sums<1>(second, scores, seat);
        second.template wait<0>();
      }
      first.template wait<0>();
      visited.give_back(kForKeys ? 0 : seat.lane); // each lane that read statistics releases them
    });

    kept.give_back(seat.lane);
    store<0>(first.sums, tile, seat);
    if constexpr (kForKeys) {
      store<1>(second.sums, tile, seat);
    }
  }

  template <int Which>
  STEELKIT_FUNC void issue_products(Scores& products, Seat<Shape> seat) const {
    products.begin();
    multiply_across<Kept<Which>, Visited<Which>>(
        products, Kept<Which>::start(kept.block() + Which * Kept<0>::kBytes, seat.top()),
        Visited<Which>::start(visited.block() + Which * Visited<0>::kBytes));
    products.commit();
  }

  template <int Which, typename Sums>
  STEELKIT_FUNC void issue_sums(Sums& sums, const Scores& weights, Seat<Shape> seat) const {
    const uint block = visited.block() + Which * Visited<0>::kBytes;
    PackedWeights<T, Shape::BN> packed;
    packed.take(weights.sums);
    sums.begin();
    packed.template multiply_down<Visited<Which>>(
        sums, Visited<Which>::start(block, 0, seat.left(kDim<Which>)));
    sums.commit();
  }

  template <int Which, int Count>
  STEELKIT_FUNC void
  store(const float (&sums)[Count], attn::KeptRows tile, Seat<Shape> seat) const {
    const int left = seat.left(kDim<Which>);
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int cols = seat.row(half) < tile.count ? kDim<Which> - left : 0;
      T* to = wiring.destination(Which, tile, seat.row(half)) + left;
      store_row(to, sums, half, 1, cols, seat.lane);
    }
  }
};

} // namespace steelkit::hopper
