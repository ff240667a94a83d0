// The steel layer's decoding loop for tiles of up to four rows, which would leave a fragment half
// empty. K and V go straight from device memory to registers, with no barrier between blocks.
//
// Layout: a lane group is BK adjacent lanes, which divide the head dim. Each group takes a few
// adjacent keys of every block, and keeps its own m, l and O. The groups are merged at the end.
// Bounds: Prefetch clamps the reads, and only the tile's rows are written.
#pragma once

#include <steelkit/attn/loader.h>
#include <steelkit/attn/masks.h>
#include <steelkit/attn/prefetch.h>
#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct VectorLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using At = typename Wiring::Row;

  STEELKIT_CONST int kRows = Shape::BM;
  STEELKIT_CONST int kGroupLanes = Shape::BK;
  STEELKIT_CONST int kSimdgroups = Shape::kThreads / kLanes;
  STEELKIT_CONST int kKeys = Shape::BN * kGroupLanes / Shape::kThreads; // per group and block

  static_assert(kLanes % kGroupLanes == 0, "BK must divide a simdgroup's lanes");
  static_assert(
      kKeys * Shape::kThreads == Shape::BN * kGroupLanes, "the lane groups must share BN equally");

  // A lane's slice of the head dim. If the group is wider than the head, its last lanes have none.
  template <int Dim>
  struct LaneSlice {
    STEELKIT_CONST int kRun = 8 * ceil_div(Dim, 8 * kGroupLanes);

    static_assert(kRun <= 16 && Dim % kRun == 0, "a head must be whole runs of 8 or 16 columns");

    static STEELKIT_FUNC int first(uint lane) { return lane % kGroupLanes * kRun; }
    static STEELKIT_FUNC bool exists(uint lane) {
      return kGroupLanes * kRun == Dim || first(lane) < Dim;
    }

    template <int Rows, typename Matrix>
    static STEELKIT_FUNC auto of(Matrix source, int top, int row, int lane) {
      using Fetched = Prefetch<Matrix, Dim, kRun, Rows, 1, kGroupLanes * kRun>;
      return Fetched::of(source, top, row, first(lane));
    }
  };

  using QKSlice = LaneSlice<In::kDim>;
  using ExtraSlice = LaneSlice<In::kExtraWidth>;
  using VSlice = LaneSlice<In::kValueDim>;

  template <int Dim>
  struct Query {
    STEELKIT_CONST int kRun = LaneSlice<Dim>::kRun;

    float values[kRun];

    static STEELKIT_FUNC Query of(Heads<T> array, At at, int lane) {
      const View<T> head = head_of(array, at.batch, at.head);
      const auto fetched = LaneSlice<Dim>::template of<1>(head, at.query, 0, lane);
      Query query;
      STEELKIT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        query.values[i] = LaneSlice<Dim>::exists(lane) ? fetched.runs[0][0].at(i) : 0;
      }
      return query;
    }
  };

  using Scores = float[kRows][kKeys];

  struct Row {
    At at;
    Softmax softmax;
    float o[VSlice::kRun];
  };

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  // Each simdgroup's O, m and l, for one row.
  struct alignas(16) Storage {
    float o[kSimdgroups][In::kValueDim];
    float row_maxes[kSimdgroups];
    float row_sums[kSimdgroups];
  };

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      const auto k = wiring.keys(wiring.in.k, tile);
      const auto k_extra = wiring.keys(wiring.in.k_extra, tile);
      const auto v = wiring.keys(wiring.in.v, tile);

      Row rows[kRows] = {};
      Query<In::kDim> q[kRows];
      Query<In::kExtraWidth> q_extra[kRows];
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const At at = wiring.indices(tile, r);
        rows[r].at = at;
        q[r] = Query<In::kDim>::of(wiring.in.q, at, worker.lane);
        if (In::kHasExtra) {
          q_extra[r] = Query<In::kExtraWidth>::of(wiring.in.q_extra, at, worker.lane);
        }
      }

      const auto blocks = wiring.blocks(tile);
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        const int key = uint(worker.index()) / kGroupLanes * kKeys; // the group's first
        // V is loaded with K, so that both are in flight together.
        const auto keys = QKSlice::template of<kKeys>(k, block.first, key, worker.lane);
        const auto values = VSlice::template of<kKeys>(v, block.first, key, worker.lane);

        // S = Q K^T
        Scores scores = {};
        multiply(q, keys, scores);
        if (In::kHasExtra) {
          const auto more = ExtraSlice::template of<kKeys>(k_extra, block.first, key, worker.lane);
          multiply(q_extra, more, scores);
        }
        // S = mask(score_mod(S))
        apply_mods(wiring, rows, block.first + key, block.is_full, scores);
        // m' = max(m, rowmax S),  P = exp(S - m'),  O = exp(m - m') O + P V
        softmax_step_and_pv(scores, values, wiring.softmax_scale(), rows);
      }

      // Over the groups g:  m = max m_g,  O = sum exp(m_g - m) O_g / sum exp(m_g - m) l_g
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r < tile.count) {
          synchronize();
          merge_lane_groups(rows[r], wiring.softmax_scale(), storage, worker);
          synchronize();
          merge_simdgroups(wiring, tile, rows[r].at, storage, worker.index());
        }
      }
    }
  }

 private:
  // Sums over the lanes whose numbers differ only in the bits from `From` up to `To`.
  template <int From, int To>
  static STEELKIT_FUNC float reduce_sum(float x) {
    STEELKIT_UNROLL
    for (ushort bit = From; bit < To; bit *= 2) {
      x += metal::simd_shuffle_xor(x, bit);
    }
    return x;
  }

  // S += Q K^T, over this lane's slice. An element of K becomes a float once, for all the rows.
  template <int Dim, typename Keys>
  static STEELKIT_FUNC void multiply(
      const thread Query<Dim> (&q)[kRows], const thread Keys& keys, thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < Query<Dim>::kRun * kKeys * kRows; ++i) {
      const int col = i / (kKeys * kRows), key = i / kRows % kKeys, r = i % kRows;
      scores[r][key] += q[r].values[col] * keys.runs[key][0].at(col);
    }
  }

  // Adds up the lanes' parts of S, and then applies score_mod and the mask.
  static STEELKIT_FUNC void apply_mods(
      const thread Wiring& wiring, const thread Row (&rows)[kRows], int first, bool is_full,
      thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < kRows * kKeys; ++i) {
      const int r = i / kKeys, key = i % kKeys;
      const float qk = reduce_sum<1, kGroupLanes>(scores[r][key]);
      scores[r][key] = wiring.score(qk, rows[r].at, first + key);
    }
    if (!is_full) {
      STEELKIT_UNROLL
      for (int i = 0; i < kRows * kKeys; ++i) {
        const int r = i / kKeys, key = i % kKeys;
        scores[r][key] = wiring.sees(rows[r].at, first + key) ? scores[r][key] : neg_inf();
      }
    }
  }

  template <typename Values>
  static STEELKIT_FUNC void softmax_step_and_pv(
      const thread Scores& scores, const thread Values& values, float scale,
      thread Row (&rows)[kRows]) {
    // m' = max(m, rowmax S),  l = exp(m - m') l,  O = exp(m - m') O
    STEELKIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float block_max = scores[r][0];
      STEELKIT_UNROLL
      for (int key = 1; key < kKeys; ++key) {
        block_max = metal::fmax(block_max, scores[r][key]);
      }
      const float rescale = rows[r].softmax.update_max(block_max, scale);
      STEELKIT_UNROLL
      for (int i = 0; i < VSlice::kRun; ++i) {
        rows[r].o[i] *= rescale;
      }
    }

    // For each key:  P = exp(S - m'),  l += P,  O += P V
    STEELKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      float p[kRows];
      bool is_seen = false;
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        p[r] = rows[r].softmax.accumulate_exp(scores[r][key], scale);
        is_seen |= scores[r][key] != neg_inf();
      }
      // An unused slot of a cache may hold NaN, and P = 0 would not cancel that.
      auto value = values.runs[key][0];
      if (!is_seen) {
        value = {};
      }
      STEELKIT_UNROLL
      for (int i = 0; i < VSlice::kRun * kRows; ++i) {
        rows[i % kRows].o[i / kRows] += p[i % kRows] * value.at(i / kRows);
      }
    }
  }

  // Merges the lane groups of one simdgroup, into its part of the storage.
  static STEELKIT_FUNC void
  merge_lane_groups(thread Row& row, float scale, threadgroup Storage& storage, Worker worker) {
    const float rescale = row.softmax.update_max(metal::simd_max(row.softmax.row_max), scale);
    const float row_sum = reduce_sum<kGroupLanes, kLanes>(row.softmax.row_sum);
    if (worker.lane == 0) {
      storage.row_maxes[worker.simdgroup] = row.softmax.row_max;
      storage.row_sums[worker.simdgroup] = row_sum;
    }
    STEELKIT_UNROLL
    for (int i = 0; i < VSlice::kRun; ++i) {
      const float sum = reduce_sum<kGroupLanes, kLanes>(rescale * row.o[i]);
      if (worker.lane < kGroupLanes && VSlice::exists(worker.lane)) {
        storage.o[worker.simdgroup][VSlice::first(worker.lane) + i] = sum;
      }
    }
  }

  // Merges the simdgroups and stores the row, with a thread for each column.
  template <typename Tile>
  static STEELKIT_FUNC void merge_simdgroups(
      const thread Wiring& wiring, Tile tile, At row, threadgroup Storage& storage,
      int index) {
    STEELKIT_ROLLED
    for (int col = index; col < In::kValueDim; col += kThreads) {
      Softmax merged;
      STEELKIT_UNROLL
      for (int each = 0; each < kSimdgroups; ++each) {
        merged.row_max = metal::fmax(merged.row_max, storage.row_maxes[each]);
      }
      float sum = 0;
      STEELKIT_UNROLL
      for (int each = 0; each < kSimdgroups; ++each) {
        const float rescale = merged.shifted_exp(storage.row_maxes[each], wiring.softmax_scale());
        merged.row_sum += rescale * storage.row_sums[each];
        sum += rescale * storage.o[each][col];
      }
      sum *= wiring.finalize(tile, row, merged, col == 0);
      wiring.destination(tile, row)[col] = typename Wiring::Result(sum);
    }
  }
};

} // namespace attn
} // namespace steelkit
