// The steel layer's loop for tiles of up to four rows, which would leave a fragment half empty.
// Keys and values go straight from device memory to registers, with no barrier between blocks.
//
// Layout: a crew is BK adjacent lanes, which share out a line's columns. It takes a few adjacent
// keys of each block, and keeps its own softmax and sums. The crews are merged once, at the end.
// Bounds: as Burst's.
#pragma once

#include <steelkit/attn/burst.h>
#include <steelkit/attn/loader.h>
#include <steelkit/attn/masks.h>
#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
struct VectorLoop {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;

  STEELKIT_CONST bool kHasExtra = In::kExtraDim > 0;
  STEELKIT_CONST int kExtraDim = kHasExtra ? In::kExtraDim : 8; // a type needs some width
  STEELKIT_CONST int kRows = Shape::BM;
  STEELKIT_CONST int kCrew = Shape::BK;
  STEELKIT_CONST int kSimdgroups = Shape::kThreads / kLanes;
  STEELKIT_CONST int kKeys = Shape::BN * kCrew / Shape::kThreads; // of a crew, in a block

  static_assert(kLanes % kCrew == 0, "BK must divide a simdgroup's lanes");
  static_assert(kKeys * Shape::kThreads == Shape::BN * kCrew, "the crews must share BN equally");

  // A lane's run of each line. Where a crew is wider than the line, the last lanes have none.
  template <int Dim>
  struct Share {
    STEELKIT_CONST int kRun = 8 * ceil_div(Dim, 8 * kCrew);

    static_assert(kRun <= 16 && Dim % kRun == 0, "a line must be whole runs of 8 or 16 columns");

    static STEELKIT_FUNC int first(uint lane) { return lane % kCrew * kRun; }
    static STEELKIT_FUNC bool exists(uint lane) { return kCrew * kRun == Dim || first(lane) < Dim; }

    template <int Lines, typename Matrix>
    static STEELKIT_FUNC auto of(Matrix source, int top, int line, int lane) {
      return Burst<Matrix, Dim, kRun, Lines, 1, kCrew * kRun>::of(source, top, line, first(lane));
    }
  };

  using KeyShare = Share<In::kDim>;
  using ExtraShare = Share<kExtraDim>;
  using ValueShare = Share<In::kValueDim>;

  template <int Dim>
  struct Query {
    STEELKIT_CONST int kRun = Share<Dim>::kRun;

    float values[kRun];

    static STEELKIT_FUNC Query of(Heads<T> array, Place at, int lane) {
      const View<T> head = head_of(array, at.batch, at.head);
      const auto line = Share<Dim>::template of<1>(head, at.query, 0, lane);
      Query query;
      STEELKIT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        query.values[i] = Share<Dim>::exists(lane) ? line.runs[0][0].at(i) : 0;
      }
      return query;
    }
  };

  using Scores = float[kRows][kKeys];

  struct Row {
    Place place;
    Softmax softmax;
    float sums[ValueShare::kRun];
  };

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  // What each simdgroup found for one row.
  struct alignas(16) Storage {
    float sums[kSimdgroups][In::kValueDim];
    float peaks[kSimdgroups];
    float totals[kSimdgroups];
  };

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      const auto k = head_of(wiring.in.k, tile.batch, tile.kv_head);
      const auto k_extra = head_of(wiring.in.k_extra, tile.batch, tile.kv_head);
      const auto v = head_of(wiring.in.v, tile.batch, tile.kv_head);

      Row rows[kRows] = {};
      Query<In::kDim> q[kRows];
      Query<kExtraDim> q_extra[kRows];
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Place at = wiring.place(tile, r);
        rows[r].place = at;
        q[r] = Query<In::kDim>::of(wiring.in.q, at, worker.lane);
        if (kHasExtra) {
          q_extra[r] = Query<kExtraDim>::of(wiring.in.q_extra, at, worker.lane);
        }
      }

      const auto blocks = wiring.blocks(tile);
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        const int line = uint(worker.index()) / kCrew * kKeys;
        // V is asked for with K, so that both are in flight together.
        const auto keys = KeyShare::template of<kKeys>(k, block.first, line, worker.lane);
        const auto values = ValueShare::template of<kKeys>(v, block.first, line, worker.lane);
        Scores scores = {};
        multiply(q, keys, scores);
        if (kHasExtra) {
          const auto more = ExtraShare::template of<kKeys>(k_extra, block.first, line, worker.lane);
          multiply(q_extra, more, scores);
        }
        score(wiring, rows, block.first + line, block.whole, scores);
        add(scores, values, wiring.factor(), rows);
      }

      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r < tile.count) {
          synchronize();
          merge_crews(rows[r], wiring.factor(), storage, worker);
          synchronize();
          finish(wiring, tile, rows[r].place, storage, worker.index());
        }
      }
    }
  }

 private:
  // Over the lanes whose numbers differ only in the bits from `From` up to `To`.
  template <int From, int To>
  static STEELKIT_FUNC float summed(float x) {
    STEELKIT_UNROLL
    for (ushort bit = From; bit < To; bit *= 2) {
      x += metal::simd_shuffle_xor(x, bit);
    }
    return x;
  }

  // Adds this lane's part of each product. A key's element is widened once, for all the rows.
  template <int Dim, typename Keys>
  static STEELKIT_FUNC void multiply(
      const thread Query<Dim> (&q)[kRows], const thread Keys& keys, thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < Query<Dim>::kRun * kKeys * kRows; ++i) {
      const int col = i / (kKeys * kRows), key = i / kRows % kKeys, r = i % kRows;
      scores[r][key] += q[r].values[col] * keys.runs[key][0].at(col);
    }
  }

  // S = mask(score(Q K^T)), from the crew's parts of the products.
  static STEELKIT_FUNC void score(
      const thread Wiring& wiring, const thread Row (&rows)[kRows], int first, bool whole,
      thread Scores& scores) {
    STEELKIT_UNROLL
    for (int i = 0; i < kRows * kKeys; ++i) {
      const int r = i / kKeys, key = i % kKeys;
      scores[r][key] = wiring.score(summed<1, kCrew>(scores[r][key]), rows[r].place, first + key);
    }
    if (!whole) {
      STEELKIT_UNROLL
      for (int i = 0; i < kRows * kKeys; ++i) {
        const int r = i / kKeys, key = i % kKeys;
        scores[r][key] = wiring.sees(rows[r].place, first + key) ? scores[r][key] : hidden();
      }
    }
  }

  // m' = max(m, S),  O = exp(m - m') O + exp(S - m') V
  template <typename Values>
  static STEELKIT_FUNC void add(
      const thread Scores& scores, const thread Values& values, float factor,
      thread Row (&rows)[kRows]) {
    STEELKIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float highest = scores[r][0];
      STEELKIT_UNROLL
      for (int key = 1; key < kKeys; ++key) {
        highest = metal::fmax(highest, scores[r][key]);
      }
      const float decay = rows[r].softmax.lift(highest, factor);
      STEELKIT_UNROLL
      for (int i = 0; i < ValueShare::kRun; ++i) {
        rows[r].sums[i] *= decay;
      }
    }
    STEELKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      float weights[kRows];
      bool is_seen = false;
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        weights[r] = rows[r].softmax.admit(scores[r][key], factor);
        is_seen |= scores[r][key] != hidden();
      }
      // An unused slot of a cache may hold NaN, which a weight of zero would not hide.
      auto line = values.runs[key][0];
      if (!is_seen) {
        line = {};
      }
      STEELKIT_UNROLL
      for (int i = 0; i < ValueShare::kRun * kRows; ++i) {
        rows[i % kRows].sums[i / kRows] += weights[i % kRows] * line.at(i / kRows);
      }
    }
  }

  // Those of one simdgroup, into its part of the storage.
  static STEELKIT_FUNC void
  merge_crews(thread Row& row, float factor, threadgroup Storage& storage, Worker worker) {
    const float decay = row.softmax.lift(metal::simd_max(row.softmax.peak), factor);
    const float total = summed<kCrew, kLanes>(row.softmax.total);
    if (worker.lane == 0) {
      storage.peaks[worker.simdgroup] = row.softmax.peak;
      storage.totals[worker.simdgroup] = total;
    }
    STEELKIT_UNROLL
    for (int i = 0; i < ValueShare::kRun; ++i) {
      const float sum = summed<kCrew, kLanes>(decay * row.sums[i]);
      if (worker.lane < kCrew && ValueShare::exists(worker.lane)) {
        storage.sums[worker.simdgroup][ValueShare::first(worker.lane) + i] = sum;
      }
    }
  }

  // Merges the simdgroups, with a thread for each column.
  template <typename Rows>
  static STEELKIT_FUNC void finish(
      const thread Wiring& wiring, Rows tile, Place row, threadgroup Storage& storage, int index) {
    STEELKIT_ROLLED
    for (int col = index; col < In::kValueDim; col += kThreads) {
      Softmax all;
      STEELKIT_UNROLL
      for (int each = 0; each < kSimdgroups; ++each) {
        all.peak = metal::fmax(all.peak, storage.peaks[each]);
      }
      float sum = 0;
      STEELKIT_UNROLL
      for (int each = 0; each < kSimdgroups; ++each) {
        const float weight = all.relative(storage.peaks[each], wiring.factor());
        all.total += weight * storage.totals[each];
        sum += weight * storage.sums[each][col];
      }
      sum *= wiring.close(tile, row, all, col == 0);
      wiring.destination(tile, row)[col] = typename Wiring::Result(sum);
    }
  }
};

} // namespace attn
} // namespace steelkit
