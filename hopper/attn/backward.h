// The hopper layer's backward loop. kernels/attention_backward.h defines the notation.
//
// Producer 0 loads the resident and streamed arrays 0, and producer 1 the arrays 1. The two
// consumers drift out of step by themselves, so one computes P and dS while the other multiplies.
// Within a consumer, one product also runs beside that work: dP beside P for dQ, or dV beside dS.
#pragma once

#include <steelkit/hopper/attn/loader.h>
#include <steelkit/hopper/attn/mma.h>
#include <steelkit/hopper/attn/schedule.h>
#include <steelkit/kernels/attention_backward.h>

namespace steelkit::hopper {

template <typename Wiring, int WarpsPerProducer>
struct BackwardLoop {
  using Producer = ProducerWarps<WarpsPerProducer>;
  using Operands = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename Operands::Element;
  using Coord = ThreadCoord<Shape>;

  STEELKIT_CONST bool kForKeys = Wiring::kForKeys;
  STEELKIT_CONST int kConsumerWarps = Shape::WM * Shape::WN;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + 2 * Producer::kThreads;

  template <int Which>
  STEELKIT_CONST int kDim = Which ? Operands::kValueDim : Operands::kDim;
  template <int Which>
  STEELKIT_CONST int kSliceWidth = Coord::slice_width(kDim<Which>);

  // Array 1's panels follow array 0's.
  template <int Which>
  using Resident = SharedTile<Shape::BM, kDim<Which>>;
  template <int Which>
  using Streamed = SharedTile<Shape::BN, kDim<Which>, Shape::WN * kSliceWidth<Which>>;

  STEELKIT_CONST int kResidentBytes = Resident<0>::kBytes + Resident<1>::kBytes;
  STEELKIT_CONST int kStreamedBytes = Streamed<0>::kBytes + Streamed<1>::kBytes;
  STEELKIT_CONST int kStats = kForKeys ? Shape::BN : 1; // a streamed query brings its RowStats
  STEELKIT_CONST int kStageBytes = kStreamedBytes + kStats * sizeof(attn::RowStats);
  STEELKIT_CONST int kResidentStages = 2 * kResidentBytes + 3 * kStageBytes <= kTileBytes ? 2 : 1;
  STEELKIT_CONST int kStages =
      lesser(4, (kTileBytes - kResidentStages * kResidentBytes) / kStageBytes);

  // Registers for each thread. Three warpgroups start with 168 each, and 40 + 2 x 232 is the same
  // total. A consumer needs kSliceWidth / 2 for each gradient, and BN / 2 each for S and dP. The
  // planner keeps those within 192, which leaves the rest for addresses and RowStats.
  STEELKIT_CONST int kProducerRegisters = 40;
  STEELKIT_CONST int kConsumerRegisters = 232;

  static_assert(kSliceWidth<0> <= 256 && kSliceWidth<1> <= 256, "a slice is too wide: raise WN");
  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BN");

  struct Storage {
    char resident[kResidentStages][kResidentBytes];
    char streamed[kStages][kStreamedBytes];
    TensorMap drafts[2][2];
    attn::RowStats row_stats[kStages][kStats];
    typename Ring<kResidentStages>::Barriers resident_barriers;
    typename Ring<kStages>::Barriers streamed_barriers;
  };

  // `maps` is device scratch of 4 x 128 bytes for each threadgroup.
  static STEELKIT_FUNC void run(const Wiring& wiring, Storage& storage, Worker worker, void* maps) {
    BackwardLoop loop = {
        wiring, storage, {storage.resident, storage.resident_barriers},
        {storage.streamed, storage.streamed_barriers}};
    if (worker.simdgroup == 0) {
      loop.resident.init(worker.lane, 2 * Producer::kWarps, kConsumerWarps);
      loop.streamed.init(worker.lane, 2 * Producer::kWarps, kConsumerWarps);
    }
    __syncthreads();

    if (const int warp = worker.simdgroup - kConsumerWarps; warp >= 0) {
      set_registers<kThreads, kProducerRegisters>();
      TensorMap* own = static_cast<TensorMap*>(maps) + 4 * worker.group;
      const Producer producer = {warp % Producer::kWarps, worker.lane};
      warp < Producer::kWarps ? loop.load<0>(worker, producer, own, storage.drafts[0])
                              : loop.load<1>(worker, producer, own + 2, storage.drafts[1]);
    } else {
      set_registers<kThreads, kConsumerRegisters>();
      const Coord coord = {worker.simdgroup, worker.lane};
      for_own_tiles(wiring, worker, [&](attn::BackwardTile tile) { loop.consume(tile, coord); });
    }
  }

  const Wiring& wiring;
  Storage& storage;
  Pipeline<kResidentStages, kResidentBytes> resident;
  // With kForKeys, every lane of a consumer reads RowStats from the stage.
  Pipeline<kStages, kStreamedBytes, kEachWarp, kForKeys ? kEachLane : kEachWarp> streamed;

 private:
  STEELKIT_CONST int kScores = Shape::BN / 2; // of a block, for each lane

  using Scores = WarpgroupMMA<T, Shape::BN>;
  template <typename Tile, int Owner>
  using Loader = TileLoader<T, Tile, attn::Heads<T>, Producer, Owner, Wiring::kRagged>;

  template <int Which>
  STEELKIT_FUNC void
  load(Worker worker, Producer producer, TensorMap* maps, TensorMap (&drafts)[2]) {
    const attn::Heads<T> arrays[2] = {
        wiring.array(Which, kForKeys), wiring.array(Which, !kForKeys)};
    const Loader<Resident<Which>, 0> rows = {arrays[0], maps[0]};
    const Loader<Streamed<Which>, 1> cols = {arrays[1], maps[1]};
    rows.prepare(drafts, producer);
    cols.prepare(drafts, producer);

    for_own_tiles(wiring, worker, [&](attn::BackwardTile tile) {
      resident.produce(producer, [&](uint to, Barrier full) {
        rows.load(
            wiring.resident(Which, tile), tile.first, to + Which * Resident<0>::kBytes, full,
            producer);
      });
      for_blocks(tile, [&](int pass, attn::Block block) {
        streamed.produce(producer, [&](uint to, Barrier full) {
          to += Which * Streamed<0>::kBytes;
          cols.load(wiring.streamed(Which, tile, pass), block.first, to, full, producer);
          if constexpr (kForKeys && Which) {
            if (producer.index() == 0) {
              load_row_stats(wiring.indices(tile, pass, 0, block.first), full);
            }
          }
        });
      });
    });
  }

  // From the block's first query. Places past the last are left as they are, and are masked.
  STEELKIT_FUNC void load_row_stats(attn::Indices at, Barrier full) {
    const attn::Sizes sizes = wiring.in.sizes;
    const long row = attn::lse_index(sizes, at);
    load_bulk(
        shared_address(storage.row_stats[streamed.stage]),
        reinterpret_cast<const attn::RowStats*>(wiring.stats) + row,
        lesser(Shape::BN, sizes.queries - at.query) * sizeof(attn::RowStats), full);
  }

  template <typename Body>
  STEELKIT_FUNC void for_blocks(attn::BackwardTile tile, Body body) const {
    STEELKIT_ROLLED
    for (int pass = 0; pass < wiring.passes(); ++pass) {
      const auto blocks = wiring.blocks(tile, pass);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        body(pass, blocks.at(j));
      }
    }
  }

  STEELKIT_FUNC void consume(attn::BackwardTile tile, Coord coord) {
    WarpgroupMMA<T, kSliceWidth<0>> grad0; // dQ, or dK
    WarpgroupMMA<T, kSliceWidth<1>> grad1; // dV
    attn::RowStats own[2] = {};
    STEELKIT_UNROLL
    for (int half = 0; half < 2 && !kForKeys; ++half) {
      own[half] = wiring.row_stats(wiring.indices(tile, 0, coord.row(half), 0));
    }
    resident.consumer_wait();

    for_blocks(tile, [&](int pass, attn::Block block) {
      const auto col = [&](int i) { return block.first + col_of(i, coord.lane); };
      const auto indices = [&](int i) {
        return wiring.indices(tile, pass, coord.row(half_of(i)), col(i));
      };
      const auto row_stats = [&](int i) -> const attn::RowStats& {
        return kForKeys ? storage.row_stats[streamed.stage][col_of(i, coord.lane)]
                        : own[half_of(i)];
      };

      // S = Q K^T,  dP = dO V^T
      Scores s = Scores::unset(), dp = Scores::unset();
      streamed.consumer_wait();
      issue_scores<0>(s, coord);
      issue_scores<1>(dp, coord);
      s.template wait<kForKeys ? 0 : 1>();

      // P = exp(S - lse),  W = P * score_mod'(S), which is dS for dP - delta = 1.  W overwrites S.
      Scores& w = s;
      RegisterOperand<T, Shape::BN> packed_p, packed_ds;
      const auto weigh = [&](auto is_full) {
        STEELKIT_UNROLL
        for (int i = 0; i < kScores; i += 2) {
          float p[2];
          STEELKIT_UNROLL
          for (int j = i; j < i + 2; ++j) {
            const attn::RowStats row = {row_stats(j).row_max, row_stats(j).log2_row_sum, 0};
            const auto grads = wiring.softmax_backward(s.sums[j], 1, indices(j), row);
            const bool seen = is_full || wiring.sees(indices(j), col(j));
            p[j - i] = seen ? grads.p : 0;
            w.sums[j] = seen ? grads.ds : 0;
          }
          if constexpr (kForKeys) {
            packed_p.set(i / 2, p[0], p[1]);
          }
        }
      };
      block.is_full ? weigh(BoolConstant<true>{}) : weigh(BoolConstant<false>{});
      w.pin();

      if constexpr (kForKeys) {
        // dV += P^T dO
        dp.pin();
        issue_grad<1>(grad1, packed_p, coord);
      } else {
        dp.template wait<0>();
      }

      // dS = W * (dP - delta). Where a score is hidden, dP or delta may be NaN.
      STEELKIT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        dp.sums[i] -= row_stats(i).delta;
      }
      if (!block.is_full) {
        STEELKIT_UNROLL
        for (int i = 0; i < kScores; ++i) {
          dp.sums[i] = w.sums[i] == 0 ? 0 : dp.sums[i];
        }
      }
      STEELKIT_UNROLL
      for (int i = 0; i < kScores; ++i) {
        w.sums[i] *= dp.sums[i];
      }

      // dQ += dS K, or else dK += dS^T Q
      packed_ds.convert(w.sums);
      issue_grad<0>(grad0, packed_ds, coord);
      grad0.template wait<0>();
      streamed.consumer_release(coord.lane);
    });

    resident.consumer_release(coord.lane);
    grad0.template wait<0>();
    store<0>(grad0.sums, tile, coord);
    if constexpr (kForKeys) {
      grad1.pin();
      store<1>(grad1.sums, tile, coord);
    }
  }

  template <int Which>
  STEELKIT_FUNC uint streamed_at() const { return streamed.smem() + Which * Streamed<0>::kBytes; }

  template <int Which>
  STEELKIT_FUNC void issue_scores(Scores& scores, Coord coord) const {
    const uint right = Streamed<Which>::start(streamed_at<Which>());
    scores.arrive();
    mma_ss<Resident<Which>, Streamed<Which>>(
        scores, Resident<Which>::start(resident.smem() + Which * Resident<0>::kBytes, coord.top()),
        right);
    scores.commit();
  }

  template <int Which, typename Gradient>
  STEELKIT_FUNC void
  issue_grad(Gradient& grad, const RegisterOperand<T, Shape::BN>& p_or_ds, Coord coord) const {
    grad.arrive();
    p_or_ds.template mma_rs<Streamed<Which>>(
        grad, Streamed<Which>::start(streamed_at<Which>(), 0, coord.left(kDim<Which>)));
    grad.commit();
  }

  template <int Which, int Count>
  STEELKIT_FUNC void store(const float (&grad)[Count], attn::BackwardTile tile, Coord coord) const {
    const int left = coord.left(kDim<Which>);
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int cols = coord.row(half) < tile.count ? kDim<Which> - left : 0;
      T* to = wiring.destination(Which, tile, coord.row(half)) + left;
      store_row(to, grad, half, 1, cols, coord.lane);
    }
  }
};

} // namespace steelkit::hopper
