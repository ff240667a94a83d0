// The hopper layer's forward loop, which is warp-specialized like FlashAttention-3's. One producer
// loads Q and K, another loads V, and each consumer warpgroup computes 64 rows. attn/softmax.h
// defines the notation.
//
// A consumer issues Q K^T for block j together with P V for block j - 1, and takes block j's
// softmax step while P V runs. Decoding uses the same loop, unless decode.h takes it: it is bound
// by memory, so a tile of mostly empty rows costs nothing.
#pragma once

#include <steelkit/hopper/attn/array_mask.h>
#include <steelkit/hopper/attn/dequantizing_loader.h>
#include <steelkit/hopper/attn/masked_values.h>
#include <steelkit/hopper/attn/mma.h>
#include <steelkit/hopper/attn/schedule.h>
#include <steelkit/kernels/attention.h>

namespace steelkit::hopper {

// With a quantized cache, decoding is mostly the producers' work, so they get more warps.
template <typename Wiring, int WarpsPerProducer>
struct AttentionLoop {
  using Producer = ProducerWarps<WarpsPerProducer>;
  using Operands = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename Operands::Element;
  using Work = typename Wiring::Tile;
  using Coord = ThreadCoord<Shape>;

  STEELKIT_CONST int kConsumerWarps = Shape::WM * Shape::WN;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + 2 * Producer::kThreads;
  STEELKIT_CONST int kValueDim = Operands::kValueDim;
  STEELKIT_CONST int kSliceWidth = Coord::slice_width(kValueDim);
  STEELKIT_CONST bool kHasExtra = Operands::kHasExtra;

  // The extra dims' panels follow Q's and K's.
  using Q = SharedTile<Shape::BM, Operands::kDim>;
  using K = SharedTile<Shape::BN, Operands::kDim>;
  using V = SharedTile<Shape::BN, kValueDim, Shape::WN * kSliceWidth>;
  using ExtraQ = SharedTile<Shape::BM, Operands::kExtraDim>;
  using ExtraK = SharedTile<Shape::BN, Operands::kExtraDim>;

  STEELKIT_CONST int kQueryBytes = Q::kBytes + ExtraQ::kBytes;
  STEELKIT_CONST int kKeyBytes = K::kBytes + ExtraK::kBytes;
  STEELKIT_CONST int kStageBytes = kKeyBytes + V::kBytes;
  STEELKIT_CONST int kQStages = 2 * (kQueryBytes + kStageBytes) <= kTileBytes ? 2 : 1;
  STEELKIT_CONST int kStages = lesser(4, (kTileBytes - kQStages * kQueryBytes) / kStageBytes);

  static_assert(kSliceWidth <= 256, "a warpgroup holds at most 256 columns of O: raise WN");
  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BN");

  // In a grouped tile the consumers write to V's stages too.
  using Masked = MaskedValues<V, kConsumerWarps>;
  STEELKIT_CONST Arrivals kValueArrivals = Wiring::kGrouped ? kEachLane : kEachWarp;

  struct Storage {
    char q[kQStages][kQueryBytes];
    char k[kStages][kKeyBytes];
    char v[kStages][V::kBytes];
    TensorMap drafts[2][2];
    typename Ring<kQStages>::Barriers q_barriers;
    typename Ring<kStages>::Barriers k_barriers, v_barriers;
    Masked masked;
  };

  // `maps` is device scratch of 5 x 128 bytes for each threadgroup.
  static STEELKIT_FUNC void run(const Wiring& wiring, Storage& storage, Worker worker, void* maps) {
    AttentionLoop loop = {
        wiring, {storage.q, storage.q_barriers}, {storage.k, storage.k_barriers},
        {storage.v, storage.v_barriers}, storage.masked};
    if (worker.simdgroup == 0) {
      loop.queries.init(worker.lane, Producer::kWarps, kConsumerWarps);
      loop.keys.init(worker.lane, Producer::kWarps, kConsumerWarps);
      loop.values.init(worker.lane, Producer::kWarps, kConsumerWarps);
    }
    __syncthreads();

    if (const int warp = worker.simdgroup - kConsumerWarps; warp >= 0) {
      set_registers<kThreads, kProducerRegisters>();
      TensorMap* own = static_cast<TensorMap*>(maps) + 5 * worker.group;
      const Producer producer = {warp % Producer::kWarps, worker.lane};
      warp < Producer::kWarps ? loop.load_qk(worker, producer, own, storage.drafts[0])
                              : loop.load_v(worker, producer, own[4], storage.drafts[1]);
    } else {
      set_registers<kThreads, kConsumerRegisters>();
      loop.consume(worker);
    }
  }

  const Wiring& wiring;
  Pipeline<kQStages, kQueryBytes> queries;
  Pipeline<kStages, kKeyBytes> keys;
  Pipeline<kStages, V::kBytes, kValueArrivals, kValueArrivals> values;
  Masked& masked;

 private:
  STEELKIT_CONST bool kDequantizes =
      kIsQuantized<typename Operands::Keys> || kIsQuantized<typename Operands::Values>;

  // Registers for each thread. The warpgroups start with equal shares of the multiprocessor's 64 K,
  // rounded down to a multiple of 8. Then the producers give up what they can, and the consumers
  // take it. The total over the warpgroups must not grow:
  //
  //   producers' work    WarpsPerProducer    at the start    producers + consumers
  //   TMA or copies      2                   3 x 168         1 x 40  + 2 x 232
  //   dequantizing       2                   3 x 168         1 x 88  + 2 x 208
  //   dequantizing       4                   3 x 168         2 x 128 + 1 x 232
  //   dequantizing       8                   5 x 96          4 x 64  + 1 x 224
  //
  // With only two warpgroups every thread may have 255, and set_registers() does nothing.
  // A consumer needs kSliceWidth / 2 for O, BN / 2 for S and BN / 4 for P. The planner keeps those
  // within 192, which leaves the rest for addresses and the softmax.
  STEELKIT_CONST int kProducerRegisters =
      WarpsPerProducer > 2 ? 512 / WarpsPerProducer : kDequantizes ? 88 : 40;
  STEELKIT_CONST int kConsumerRegisters =
      WarpsPerProducer == 8 ? 224 : kProducerRegisters == 88 ? 208 : 232;

  using Scores = WarpgroupMMA<T, Shape::BN>;
  using Output = WarpgroupMMA<T, kSliceWidth>;
  using Probabilities = RegisterOperand<T, Shape::BN>;

  // A grouped tile zeroes the values that it masks, so it may load those past a sequence's end.
  template <typename Tile, typename Array, int Owner>
  using KeyLoader = TileLoader<
      T, Tile, Array, Producer, Owner, Wiring::kRagged && !Wiring::kGrouped, Wiring::kPageSize>;

  static_assert(Wiring::kGrouped || !Wiring::kPageSize, "a tile over pages must be grouped");

  struct Row {
    typename Wiring::Row at;
    attn::Softmax softmax;
    float rescale;
  };

  struct WorkTile {
    Work tile;
    decltype(wiring.blocks(tile)) blocks;
    attn::Block first_block;
  };

  STEELKIT_FUNC void
  load_qk(Worker worker, Producer producer, TensorMap* maps, TensorMap (&drafts)[2]) {
    const Operands& in = wiring.in;
    const KeyLoader<K, typename Operands::Keys, 0> k = {in.k, maps[0]};
    const TileLoader<T, Q, attn::Heads<T>, Producer, 1> q = {in.q, maps[1]};
    const KeyLoader<ExtraK, attn::Heads<T>, 1> k_extra = {in.k_extra, maps[2]};
    const TileLoader<T, ExtraQ, attn::Heads<T>, Producer, 0> q_extra = {in.q_extra, maps[3]};
    k.prepare(drafts, producer);
    if constexpr (!Wiring::kGrouped) {
      q.prepare(drafts, producer);
    }
    if constexpr (kHasExtra) {
      k_extra.prepare(drafts, producer);
      q_extra.prepare(drafts, producer);
    }

    for_own_tiles(wiring, worker, [&](Work tile) {
      const auto blocks = wiring.blocks(tile);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const int first = blocks.at(j).first;
        const BoxCoord box_coord = k.find(wiring.keys(in.k, tile), first, producer.lane);
        keys.produce(producer, [&](uint smem, Barrier full) {
          k.load(wiring.keys(in.k, tile), first, smem, full, producer, box_coord);
          if constexpr (kHasExtra) {
            k_extra.load(wiring.keys(in.k_extra, tile), first, smem + K::kBytes, full, producer);
          }
        });
        // Q is loaded after the first block of K, whose stage is released sooner.
        if (j == blocks.begin) {
          queries.produce(producer, [&](uint smem, Barrier full) {
            load_q<Q>(q, tile, smem, full, producer);
            if constexpr (kHasExtra) {
              load_q<ExtraQ>(q_extra, tile, smem + Q::kBytes, full, producer);
            }
          });
        }
      }
    });
  }

  // A grouped tile's rows past its count are left as they are, since their results are not stored.
  template <typename Tile, typename Loader>
  STEELKIT_FUNC void load_q(
      const Loader& q, Work tile, uint smem, Barrier full, Producer& producer) const {
    if constexpr (Wiring::kGrouped) {
      const auto source = [&](int row) {
        const auto at = wiring.indices(tile, row);
        return attn::head_of(q.array, at.batch, at.head).from(at.query, 0);
      };
      // Over pages a prompt's tiles are grouped too, and they are full.
      if constexpr (Wiring::kPageSize && Tile::kDim % 16 == 0) {
        if (q.array.first.has_aligned_rows(16) && q.array.steps_forward_by(8)) {
          return producer.template copy_aligned<Tile>(smem, tile.count, source);
        }
      }
      producer.template copy<Tile>(smem, tile.count, source);
    } else {
      q.load(attn::head_of(q.array, tile.batch, tile.head), tile.first, smem, full, producer);
    }
  }

  STEELKIT_FUNC void
  load_v(Worker worker, Producer producer, TensorMap& map, TensorMap (&drafts)[2]) {
    const KeyLoader<V, typename Operands::Values, 0> v = {wiring.in.v, map};
    v.prepare(drafts, producer);
    for_own_tiles(wiring, worker, [&](Work tile) {
      const auto blocks = wiring.blocks(tile);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const int first = blocks.at(j).first;
        const BoxCoord box_coord = v.find(wiring.keys(v.array, tile), first, producer.lane);
        values.produce(producer, [&](uint smem, Barrier full) {
          v.load(wiring.keys(v.array, tile), first, smem, full, producer, box_coord);
        });
      }
    });
  }

  STEELKIT_FUNC void consume(Worker worker) {
    const Coord coord = {worker.simdgroup, worker.lane};
    WorkTile next = work_tile(worker.group);
    STEELKIT_ROLLED
    for (TileScheduler scheduler = {0, worker.group}; scheduler.index() < wiring.count();) {
      const WorkTile work = next;
      Row rows[2] = {
          {wiring.indices(work.tile, coord.row(0))}, {wiring.indices(work.tile, coord.row(1))}};
      Output o;
      scheduler = scheduler.next(worker);
      if (work.blocks.begin < work.blocks.end) {
        mainloop(work, rows, o, coord);
        // Finding the next tile takes divisions, and perhaps loads. The last P V hides them.
        next = work_tile(scheduler.index());
        o.template wait<0>();
        values.consumer_release(coord.lane);
      } else {
        next = work_tile(scheduler.index());
      }
      store(work.tile, rows, o, coord);
    }
  }

  // An index past the last tile repeats that tile.
  STEELKIT_FUNC WorkTile work_tile(int index) const {
    asm volatile("" : "+r"(index)); // the two empty asms stop the compiler from moving this work
    const Work tile = wiring.tile(lesser(index, wiring.count() - 1));
    WorkTile work = {tile, wiring.blocks(tile)};
    if (work.blocks.begin < work.blocks.end) {
      work.first_block = work.blocks.at(work.blocks.begin);
    }
    asm volatile("" : "+r"(work.tile.batch), "+r"(work.tile.head), "+r"(work.blocks.end));
    return work;
  }

  // O = O / l
  STEELKIT_FUNC void store(Work tile, Row (&rows)[2], const Output& o, Coord coord) {
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows[half];
      row.softmax.row_sum = RowLanes::sum(row.softmax.row_sum);
      const bool exists = coord.row(half) < tile.count;
      const int left = coord.left(kValueDim);
      const bool is_writer = exists && left == 0 && coord.lane % 4 == 0;
      const float factor = wiring.finalize(tile, row.at, row.softmax, is_writer);
      auto* to = wiring.destination(tile, row.at) + left;
      store_row(to, o.sums, half, factor, exists ? kValueDim - left : 0, coord.lane);
    }
  }

  // Returns with the last block's P V still in flight.
  STEELKIT_FUNC void mainloop(const WorkTile& work, Row (&rows)[2], Output& o, Coord coord) {
    Probabilities p;
    queries.consumer_wait();
    keys.consumer_wait();

    // The first block:  S = Q K^T,  m = rowmax S,  P = exp(S - m),  l = rowsum P
    Scores first_s = Scores::unset();
    issue_qk(first_s, coord);
    Scoring<Wiring> scoring = {wiring};
    scoring.load(rows[0].at, rows[1].at, work.first_block.first, coord.lane);
    first_s.template wait<0>();
    keys.consumer_release(coord.lane);
    const uint first_visible =
        softmax_step(first_s.sums, scoring, rows, work.first_block, coord.lane);
    p.convert(first_s.sums);
    values.consumer_wait();
    zero_masked_values(work.first_block, first_visible, coord);

    STEELKIT_ROLLED
    for (int j = work.blocks.begin + 1; j < work.blocks.end; ++j) {
      const attn::Block block = work.blocks.at(j);
      keys.consumer_wait();

      // Issue S = Q K^T for this block, and O += P V for the previous one. Wait only for S.
      Scores scores = Scores::unset();
      issue_qk(scores, coord);
      issue_pv(o, p, coord);
      scoring.load(rows[0].at, rows[1].at, block.first, coord.lane);
      scores.template wait<1>();
      keys.consumer_release(coord.lane);

      // m' = max(m, rowmax S),  P = exp(S - m'),  l = exp(m - m') l + rowsum P
      const uint visible = softmax_step(scores.sums, scoring, rows, block, coord.lane);
      scores.pin();

      // Waiting for this block's V is a loop, so ptxas cannot hoist the wait for P V above the
      // softmax step.
      values.wait_for_next();
      o.template wait<0>();
      values.consumer_release(coord.lane);
      zero_masked_values(block, visible, coord);
      p.convert(scores.sums);

      // O = exp(m - m') O
      STEELKIT_UNROLL
      for (int i = 0; i < kSliceWidth / 2; ++i) {
        o.sums[i] *= rows[half_of(i)].rescale;
      }
    }

    // O += P V for the last block
    queries.consumer_release(coord.lane);
    issue_pv(o, p, coord);
  }

  // Any score function but the plain one may mask a key, by giving it a logit of -inf.
  static STEELKIT_FUNC bool may_mask(const attn::ScoreScaled&) { return false; }

  template <typename Score>
  static STEELKIT_FUNC bool may_mask(const Score&) { return true; }

  STEELKIT_FUNC bool may_mask_keys(attn::Block block) const {
    return Wiring::kGrouped && (!block.is_full || may_mask(wiring.score_mod));
  }

  STEELKIT_FUNC void zero_masked_values(attn::Block block, uint visible, Coord coord) {
    if (may_mask_keys(block)) {
      masked.zero(values.smem(), visible, coord.warp, coord.lane);
    }
  }

  STEELKIT_FUNC void issue_qk(Scores& scores, Coord coord) const {
    const uint q = Q::start(queries.smem(), coord.top());
    const uint k = K::start(keys.smem());
    scores.arrive();
    mma_ss<Q, K>(scores, q, k);
    if constexpr (kHasExtra) {
      mma_ss<ExtraQ, ExtraK, true>(scores, q + Q::kBytes / 16, k + K::kBytes / 16);
    }
    scores.commit();
  }

  STEELKIT_FUNC void issue_pv(Output& o, const Probabilities& p, Coord coord) const {
    o.arrive();
    p.template mma_rs<V>(o, V::start(values.smem(), 0, coord.left(kValueDim)));
    o.commit();
  }

  // One step of the online softmax. It overwrites S with P, and leaves the rescale factor of O in
  // `rows`. Returns a bit for each key that the lane sees, for zero_masked_values().
  STEELKIT_FUNC uint softmax_step(
      float (&scores)[Shape::BN / 2], const Scoring<Wiring>& scoring, Row (&rows)[2],
      attn::Block block, int lane) const {
    // S = mask(score_mod(S))
    float s[Shape::BN / 2];
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BN / 2; ++i) {
      s[i] = scoring.score(scores[i], rows[half_of(i)].at, block.first + col_of(i, lane), i);
    }
    if (!block.is_full) {
      STEELKIT_UNROLL
      for (int i = 0; i < Shape::BN / 2; ++i) {
        const bool seen = scoring.sees(rows[half_of(i)].at, block.first + col_of(i, lane), i);
        s[i] = seen ? s[i] : neg_inf();
      }
    }

    // m' = max(m, rowmax S),  l = exp(m - m') l
    // Each row has two running maxima, so that one fmaxf need not wait for the one before it.
    float maxes[4] = {s[0], s[1], s[2], s[3]};
    STEELKIT_UNROLL
    for (int i = 4; i < Shape::BN / 2; ++i) {
      maxes[i % 4] = fmaxf(maxes[i % 4], s[i]);
    }
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float block_max = RowLanes::max(fmaxf(maxes[2 * half], maxes[2 * half + 1]));
      rows[half].rescale = rows[half].softmax.update_max(block_max, wiring.softmax_scale());
    }
    uint visible = 0;
    if (may_mask_keys(block)) {
      STEELKIT_UNROLL
      for (int i = 0; i < Shape::BN / 2; ++i) {
        visible |= s[i] != neg_inf() ? Masked::bit(i) : 0;
      }
    }

    // P = exp(S - m'),  l += rowsum P
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BN / 2; ++i) {
      scores[i] = rows[half_of(i)].softmax.accumulate_exp(s[i], wiring.softmax_scale());
    }
    return visible;
  }
};

} // namespace steelkit::hopper
