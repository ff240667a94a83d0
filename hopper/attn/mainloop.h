// The hopper layer for attention: two teams of producers, and a consumer for each 64 rows.
//
// A consumer issues a block's scores together with the previous block's sums, and takes the softmax
// of the one while the other runs. Decoding is the same loop: memory sets its time, so a tile of
// mostly empty rows costs nothing.
#pragma once

#include <steelkit/hopper/attn/loader.h>
#include <steelkit/hopper/attn/mma.h>
#include <steelkit/hopper/attn/schedule.h>
#include <steelkit/hopper/attn/unseen.h>
#include <steelkit/kernels/attention.h>

namespace steelkit::hopper {

// Decoding a quantized cache is mostly the producer's work, and gets a larger `TeamWarps`.
template <typename Wiring, int TeamWarps>
struct AttentionLoop {
  using Team = hopper::Team<TeamWarps>;
  using Operands = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename Operands::Element;

  STEELKIT_CONST int kConsumerWarps = Shape::WM * Shape::WN;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + 2 * Team::kThreads;
  STEELKIT_CONST int kValueDim = Operands::kValueDim;
  STEELKIT_CONST int kShare = Seat<Shape>::share(kValueDim);
  STEELKIT_CONST bool kHasExtra = Operands::kExtraDim > 0;

  // The extra dims' panels follow Q's and K's.
  using Q = Panels<Shape::BM, Operands::kDim>;
  using K = Panels<Shape::BN, Operands::kDim>;
  using V = Panels<Shape::BN, kValueDim, Shape::WN * kShare>;
  using ExtraQ = Panels<Shape::BM, Operands::kExtraDim>;
  using ExtraK = Panels<Shape::BN, Operands::kExtraDim>;

  STEELKIT_CONST int kQueryBytes = Q::kBytes + ExtraQ::kBytes;
  STEELKIT_CONST int kKeyBytes = K::kBytes + ExtraK::kBytes;
  STEELKIT_CONST int kStageBytes = kKeyBytes + V::kBytes;
  STEELKIT_CONST int kTiles = 2 * (kQueryBytes + kStageBytes) <= kBlockBytes ? 2 : 1;
  STEELKIT_CONST int kStages = lesser(4, (kBlockBytes - kTiles * kQueryBytes) / kStageBytes);

  static_assert(kShare <= 256, "a warpgroup holds at most 256 columns of sums: raise WN");
  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BN");

  using Unseen = UnseenLines<V, kConsumerWarps>;

  struct Storage {
    char q[kTiles][kQueryBytes];
    char k[kStages][kKeyBytes];
    char v[kStages][V::kBytes];
    TensorMap drafts[2][2];
    typename Ring<kTiles>::Barriers of_q;
    typename Ring<kStages>::Barriers of_k, of_v;
    Unseen unseen;
  };

  // `maps` is device scratch of 5 x 128 bytes for each threadgroup.
  static STEELKIT_FUNC void run(const Wiring& wiring, Storage& storage, Worker worker, void* maps) {
    AttentionLoop loop = {
        wiring, {storage.q, storage.of_q}, {storage.k, storage.of_k}, {storage.v, storage.of_v},
        storage.unseen};
    if (worker.simdgroup == 0) {
      loop.queries.init(worker.lane, Team::kWarps, kConsumerWarps);
      loop.keys.init(worker.lane, Team::kWarps, kConsumerWarps);
      loop.values.init(worker.lane, Team::kWarps, kConsumerWarps);
    }
    __syncthreads();

    if (const int warp = worker.simdgroup - kConsumerWarps; warp >= 0) {
      set_registers<kThreads, kProducerRegisters>();
      TensorMap* own = static_cast<TensorMap*>(maps) + 5 * worker.group;
      const Team team = {warp % Team::kWarps, worker.lane};
      warp < Team::kWarps ? loop.bring_keys(worker, team, own, storage.drafts[0])
                          : loop.bring_values(worker, team, own[4], storage.drafts[1]);
    } else {
      set_registers<kThreads, kConsumerRegisters>();
      loop.consume(worker);
    }
  }

  const Wiring& wiring;
  Slots<kTiles, kQueryBytes> queries;
  Slots<kStages, kKeyBytes> keys;
  Slots<kStages, V::kBytes> values;
  Unseen& unseen;

 private:
  STEELKIT_CONST bool kDecodes =
      kIsQuantized<typename Operands::Keys> || kIsQuantized<typename Operands::Values>;
  STEELKIT_CONST int kProducerRegisters = TeamWarps > 2 ? 512 / TeamWarps : kDecodes ? 88 : 40;
  STEELKIT_CONST int kConsumerRegisters =
      TeamWarps == 8 ? 224 : kProducerRegisters == 88 ? 208 : 232;

  using Scores = WarpgroupMMA<T, Shape::BN>;
  using Sums = WarpgroupMMA<T, kShare>;
  using Weights = PackedWeights<T, Shape::BN>;

  struct Row {
    attn::Place place;
    attn::Softmax softmax;
    float decay;
  };

  struct Job {
    attn::Rows tile;
    decltype(wiring.blocks(tile)) blocks;
    attn::Block opening;
  };

  STEELKIT_FUNC void bring_keys(Worker worker, Team team, TensorMap* maps, TensorMap (&drafts)[2]) {
    const Operands& in = wiring.in;
    const Feed<T, K, typename Operands::Keys, Team, 0> k = {in.k, maps[0]};
    const Feed<T, Q, attn::Heads<T>, Team, 1> q = {in.q, maps[1]};
    const Feed<T, ExtraK, attn::Heads<T>, Team, 1> k_extra = {in.k_extra, maps[2]};
    const Feed<T, ExtraQ, attn::Heads<T>, Team, 0> q_extra = {in.q_extra, maps[3]};
    k.prepare(drafts, team);
    if constexpr (!Wiring::kGrouped) {
      q.prepare(drafts, team);
    }
    if constexpr (kHasExtra) {
      k_extra.prepare(drafts, team);
      q_extra.prepare(drafts, team);
    }

    for_own_tiles(wiring, worker, [&](attn::Rows tile) {
      const auto blocks = wiring.blocks(tile);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const int first = blocks.at(j).first;
        keys.fill(team, [&](uint block, Barrier full) {
          k.load(attn::head_of(in.k, tile.batch, tile.kv_head), first, block, full, team);
          if constexpr (kHasExtra) {
            const View<T> matrix = attn::head_of(in.k_extra, tile.batch, tile.kv_head);
            k_extra.load(matrix, first, block + K::kBytes, full, team);
          }
        });
        // After the first keys, whose stage is free sooner.
        if (j == blocks.begin) {
          queries.fill(team, [&](uint block, Barrier full) {
            load_rows<Q>(q, tile, block, full, team);
            if constexpr (kHasExtra) {
              load_rows<ExtraQ>(q_extra, tile, block + Q::kBytes, full, team);
            }
          });
        }
      }
    });
  }

  // What a grouped tile's other rows hold reaches only sums that are never stored.
  template <typename Block, typename Source>
  STEELKIT_FUNC void
  load_rows(const Source& feed, attn::Rows tile, uint block, Barrier full, Team& team) const {
    if constexpr (Wiring::kGrouped) {
      team.template copy<Block>(block, tile.count, [&](int row) {
        const attn::Place at = wiring.place(tile, row);
        return attn::head_of(feed.array, at.batch, at.head).from(at.query, 0);
      });
    } else {
      feed.load(attn::head_of(feed.array, tile.batch, tile.head), tile.first, block, full, team);
    }
  }

  STEELKIT_FUNC void
  bring_values(Worker worker, Team team, TensorMap& map, TensorMap (&drafts)[2]) {
    const Feed<T, V, typename Operands::Values, Team, 0> v = {wiring.in.v, map};
    v.prepare(drafts, team);
    for_own_tiles(wiring, worker, [&](attn::Rows tile) {
      const auto blocks = wiring.blocks(tile);
      STEELKIT_ROLLED
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const int first = blocks.at(j).first;
        values.fill(team, [&](uint block, Barrier full) {
          v.load(attn::head_of(v.array, tile.batch, tile.kv_head), first, block, full, team);
        });
      }
    });
  }

  STEELKIT_FUNC void consume(Worker worker) {
    const Seat<Shape> seat = {worker.simdgroup, worker.lane};
    Job next = job_of(worker.group);
    STEELKIT_ROLLED
    for (Turn turn = {0, worker.group}; turn.index() < wiring.count();) {
      const Job job = next;
      Row rows[2] = {{wiring.place(job.tile, seat.row(0))}, {wiring.place(job.tile, seat.row(1))}};
      Sums sums;
      turn = turn.next(worker);
      if (job.blocks.begin < job.blocks.end) {
        attend(job, rows, sums, seat);
        // Finding a job takes divisions, and perhaps loads. Here the last wgmmas hide them.
        next = job_of(turn.index());
        sums.template wait<0>();
        values.give_back(seat.lane);
      } else {
        next = job_of(turn.index());
      }
      store(job.tile, rows, sums, seat);
    }
  }

  // Past the last tile, it repeats that one.
  STEELKIT_FUNC Job job_of(int index) const {
    asm volatile("" : "+r"(index)); // this and the next keep the work where it is asked for
    const attn::Rows tile = wiring.tile(lesser(index, wiring.count() - 1));
    Job job = {tile, wiring.blocks(tile)};
    if (job.blocks.begin < job.blocks.end) {
      job.opening = job.blocks.at(job.blocks.begin);
    }
    asm volatile("" : "+r"(job.tile.batch), "+r"(job.tile.head), "+r"(job.blocks.end));
    return job;
  }

  STEELKIT_FUNC void store(attn::Rows tile, Row (&rows)[2], const Sums& sums, Seat<Shape> seat) {
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows[half];
      row.softmax.total += metal::simd_shuffle_xor(row.softmax.total, 1);
      row.softmax.total += metal::simd_shuffle_xor(row.softmax.total, 2);
      const bool exists = seat.row(half) < tile.count;
      const int left = seat.left(kValueDim);
      const bool records = exists && left == 0 && seat.lane % 4 == 0;
      const float factor = wiring.close(tile, row.place, row.softmax, records);
      auto* to = wiring.destination(tile, row.place) + left;
      store_row(to, sums.sums, half, factor, exists ? kValueDim - left : 0, seat.lane);
    }
  }

  // Leaves the last block's sums in flight.
  STEELKIT_FUNC void attend(const Job& job, Row (&rows)[2], Sums& sums, Seat<Shape> seat) {
    Weights weights;
    queries.wait_full();
    keys.wait_full();
    Scores first = Scores::unset();
    issue_scores(first, seat);
    first.template wait<0>();
    keys.give_back(seat.lane);
    const uint opened = soften(first.sums, rows, job.opening, seat.lane);
    weights.take(first.sums);
    values.wait_full();
    clear_unseen(job.opening, opened, seat);

    STEELKIT_ROLLED
    for (int j = job.blocks.begin + 1; j < job.blocks.end; ++j) {
      const attn::Block block = job.blocks.at(j);
      keys.wait_full();
      Scores scores = Scores::unset();
      issue_scores(scores, seat);
      issue_sums(sums, weights, seat);
      scores.template wait<1>();
      keys.give_back(seat.lane);
      const uint seen = soften(scores.sums, rows, block, seat.lane);
      scores.pin();
      // A wait is a loop, which keeps the assembler from hoisting the next one above the softmax.
      values.wait_for_next();
      sums.template wait<0>();
      values.give_back(seat.lane);
      clear_unseen(block, seen, seat);
      weights.take(scores.sums);
      STEELKIT_UNROLL
      for (int i = 0; i < kShare / 2; ++i) {
        sums.sums[i] *= rows[half_of(i)].decay;
      }
    }

    queries.give_back(seat.lane);
    issue_sums(sums, weights, seat);
  }

  // Any score function but the plain one may hide keys with a logit of -inf.
  static STEELKIT_FUNC bool may_hide(const attn::ScoreScaled&) { return false; }

  template <typename Score>
  static STEELKIT_FUNC bool may_hide(const Score&) { return true; }

  STEELKIT_FUNC bool may_have_unseen(attn::Block block) const {
    return Wiring::kGrouped && (!block.whole || may_hide(wiring.function));
  }

  STEELKIT_FUNC void clear_unseen(attn::Block block, uint seen, Seat<Shape> seat) {
    if (may_have_unseen(block)) {
      unseen.clear(values.block(), seen, seat.warp, seat.lane);
    }
  }

  STEELKIT_FUNC void issue_scores(Scores& scores, Seat<Shape> seat) const {
    const uint q = Q::start(queries.block(), seat.top());
    const uint k = K::start(keys.block());
    scores.begin();
    multiply_across<Q, K>(scores, q, k);
    if constexpr (kHasExtra) {
      multiply_across<ExtraQ, ExtraK, true>(scores, q + Q::kBytes / 16, k + K::kBytes / 16);
    }
    scores.commit();
  }

  STEELKIT_FUNC void issue_sums(Sums& sums, const Weights& weights, Seat<Shape> seat) const {
    sums.begin();
    weights.template multiply_down<V>(sums, V::start(values.block(), 0, seat.left(kValueDim)));
    sums.commit();
  }

  // Turns a block's products into its weights, in place. Returns the keys that the lane sees.
  STEELKIT_FUNC uint
  soften(float (&sums)[Shape::BN / 2], Row (&rows)[2], attn::Block block, int lane) const {
    float x[Shape::BN / 2];
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BN / 2; ++i) {
      x[i] = wiring.score(sums[i], rows[half_of(i)].place, block.first + col_of(i, lane));
    }
    if (!block.whole) {
      STEELKIT_UNROLL
      for (int i = 0; i < Shape::BN / 2; ++i) {
        const bool seen = wiring.sees(rows[half_of(i)].place, block.first + col_of(i, lane));
        x[i] = seen ? x[i] : attn::hidden();
      }
    }
    // Two chains for each row, as one would wait on its own latency.
    float peaks[4] = {x[0], x[1], x[2], x[3]};
    STEELKIT_UNROLL
    for (int i = 4; i < Shape::BN / 2; ++i) {
      peaks[i % 4] = fmaxf(peaks[i % 4], x[i]);
    }
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(peaks[2 * half], peaks[2 * half + 1]);
      peak = fmaxf(peak, metal::simd_shuffle_xor(peak, 1));
      peak = fmaxf(peak, metal::simd_shuffle_xor(peak, 2));
      rows[half].decay = rows[half].softmax.lift(peak, wiring.factor());
    }
    uint seen = 0;
    if (may_have_unseen(block)) {
      STEELKIT_UNROLL
      for (int i = 0; i < Shape::BN / 2; ++i) {
        seen |= x[i] != attn::hidden() ? Unseen::bit(i) : 0;
      }
    }
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BN / 2; ++i) {
      sums[i] = rows[half_of(i)].softmax.admit(x[i], wiring.factor());
    }
    return seen;
  }
};

} // namespace steelkit::hopper
