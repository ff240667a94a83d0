// The steel layer's loop for tiles of one or two rows, which would leave a fragment mostly empty.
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

  // A lane's columns of a query. A simdgroup's first crew reads them for the others.
  template <int Dim>
  struct Query {
    using Line = Burst<View<T>, 1, Dim, kCrew>;

    float values[Line::kRun];

    static STEELKIT_FUNC Query of(Heads<T> array, Place at, int lane) {
      Line line = {};
      if (lane < kCrew) {
        line = Line::of(head_of(array, at.batch, at.head), at.query, lane);
      }
      Query query;
      STEELKIT_UNROLL
      for (int i = 0; i < Line::kRun; ++i) {
        query.values[i] = metal::simd_shuffle(line.at(0, i), ushort(uint(lane) % kCrew));
      }
      return query;
    }
  };

  using Keys = Burst<typename In::Keys::Matrix, kKeys, In::kDim, kCrew>;
  using ExtraKeys = Burst<View<T>, kKeys, kExtraDim, kCrew>;
  using Values = Burst<typename In::Values::Matrix, kKeys, In::kValueDim, kCrew>;

  struct Row {
    Place place;
    Query<In::kDim> q;
    Query<kExtraDim> q_extra;
    Softmax softmax;
    float scores[kKeys];
    float sums[Values::kRun];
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
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      const auto k = head_of(wiring.in.k, tile.batch, tile.kv_head);
      const auto k_extra = head_of(wiring.in.k_extra, tile.batch, tile.kv_head);
      const auto v = head_of(wiring.in.v, tile.batch, tile.kv_head);

      Row rows[kRows] = {};
      STEELKIT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Place at = wiring.place(tile, r);
        rows[r].place = at;
        rows[r].q = Query<In::kDim>::of(wiring.in.q, at, worker.lane);
        if (kHasExtra) {
          rows[r].q_extra = Query<kExtraDim>::of(wiring.in.q_extra, at, worker.lane);
        }
      }

      const auto blocks = wiring.blocks(tile);
      for (int j = blocks.begin; j < blocks.end; ++j) {
        const Block block = blocks.at(j);
        const int first = block.first + uint(worker.index()) / kCrew * kKeys;
        const Keys keys = Keys::of(k, first, worker.lane);
        ExtraKeys extra_keys = {};
        if (kHasExtra) {
          extra_keys = ExtraKeys::of(k_extra, first, worker.lane);
        }
        STEELKIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          score(wiring, keys, extra_keys, first, block.whole, rows[r]);
        }

        const Values values = Values::of(v, first, worker.lane);
        STEELKIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          add(values, wiring.factor(), rows[r]);
        }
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
  template <typename One, typename Many>
  static STEELKIT_FUNC float product(const thread One& query, const thread Many& keys, int key) {
    float sum = 0;
    STEELKIT_UNROLL
    for (int i = 0; i < Many::kRun; ++i) {
      sum += query.values[i] * keys.at(key, i);
    }
    return sum;
  }

  // Over the lanes whose numbers differ only in the bits from `From` up to `To`.
  template <int From, int To>
  static STEELKIT_FUNC float summed(float x) {
    STEELKIT_UNROLL
    for (ushort bit = From; bit < To; bit *= 2) {
      x += metal::simd_shuffle_xor(x, bit);
    }
    return x;
  }

  static STEELKIT_FUNC void score(
      const thread Wiring& wiring, const thread Keys& keys, const thread ExtraKeys& extra_keys,
      int first, bool whole, thread Row& row) {
    STEELKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      float qk = product(row.q, keys, key);
      if (kHasExtra) {
        qk += product(row.q_extra, extra_keys, key);
      }
      row.scores[key] = wiring.score(summed<1, kCrew>(qk), row.place, first + key);
    }
    if (!whole) {
      STEELKIT_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        row.scores[key] = wiring.sees(row.place, first + key) ? row.scores[key] : hidden();
      }
    }
  }

  static STEELKIT_FUNC void add(const thread Values& values, float factor, thread Row& row) {
    float highest = row.scores[0];
    STEELKIT_UNROLL
    for (int key = 1; key < kKeys; ++key) {
      highest = metal::fmax(highest, row.scores[key]);
    }
    const float decay = row.softmax.lift(highest, factor);
    STEELKIT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      const float weight = row.softmax.admit(row.scores[key], factor);
      STEELKIT_UNROLL
      for (int i = 0; i < Values::kRun; ++i) {
        row.sums[i] = row.sums[i] * (key == 0 ? decay : 1) + weight * values.at(key, i);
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
    for (int i = 0; i < Values::kRun; ++i) {
      const float sum = summed<kCrew, kLanes>(decay * row.sums[i]);
      if (worker.lane < kCrew && Values::Own::exists(worker.lane)) {
        storage.sums[worker.simdgroup][Values::Own::first(worker.lane) + i] = sum;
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
      float sum = 0;
      STEELKIT_ROLLED
      for (int each = 0; each < kSimdgroups; ++each) {
        sum *= all.lift(storage.peaks[each], wiring.factor());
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
