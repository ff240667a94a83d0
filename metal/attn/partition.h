// How the steel layer partitions a tile of attention among WM x WN simdgroups. Each has one
//
//   row group    8 of the tile's rows
//   dim slice    one of WN parts of the head dim, when one lane's registers cannot hold all of it
//   key slice    one of kKeySlices parts of each block's keys
//
// There is a single key slice unless WM is more than the tile's row groups, as in decoding.
//
// Layout: a simdgroup's scores are a row of 8 x 8 fragments.
// Bounds: only the caller's threadgroup storage is touched.
#pragma once

#include <steelkit/attn/loader.h>
#include <steelkit/gemm/mma.h>

namespace steelkit {
namespace attn {

// A thread's coordinates in its tile.
template <typename Shape>
struct ThreadCoord {
  STEELKIT_CONST int kKeySlices = Shape::WM * Fragment::kSize / Shape::BM;
  // The fragments of S that a simdgroup has in each block.
  STEELKIT_CONST int kFragments = Shape::BN / (kKeySlices * Fragment::kSize);

  static_assert(Shape::BM % Fragment::kSize == 0, "BM must be a multiple of 8");
  static_assert(kKeySlices * Shape::BM == Shape::WM * Fragment::kSize, "BM must divide 8 * WM");
  static_assert(Shape::BN % (kKeySlices * Fragment::kSize) == 0, "a key slice needs 8 keys of BN");

  int lane;
  int dim_slice;
  int key_slice;
  int row; // of the tile

  static STEELKIT_FUNC ThreadCoord of(Worker worker) {
    const uint m = uint(worker.simdgroup) / Shape::WN;
    return {
        worker.lane, int(uint(worker.simdgroup) % Shape::WN), int(m % kKeySlices),
        int(m / kKeySlices) * Fragment::kSize + Fragment::row(worker.lane)};
  }

  // The first column, within a block of S, of the simdgroup's nth fragment.
  STEELKIT_FUNC int fragment_col(int n) const thread {
    return (key_slice * kFragments + n) * Fragment::kSize;
  }

  // The column, within a block of S, of the lane's ith score.
  STEELKIT_FUNC int score_col(int i) const thread {
    return fragment_col(i / 2) + Fragment::col(lane) + i % 2;
  }

  // True for one of the threads that share a row.
  STEELKIT_FUNC bool is_row_leader() const thread {
    return (dim_slice | key_slice | Fragment::col(lane)) == 0;
  }
};

// A row group's 8 x 8N matrix. A lane has 2N values of one row, which three other lanes share.
template <int N>
struct Fragments {
  Fragment::Matrix matrices[N];

  static STEELKIT_FUNC Fragments zeros() {
    Fragments all;
    STEELKIT_UNROLL
    for (int n = 0; n < N; ++n) {
      all.matrices[n] = Fragment::of(0.0f, 0.0f);
    }
    return all;
  }

  STEELKIT_FUNC float get(int i) thread { return matrices[i / 2].thread_elements()[i % 2]; }
  STEELKIT_FUNC void set(int i, float x) thread { matrices[i / 2].thread_elements()[i % 2] = x; }
};

// Passes values among `Peers` simdgroups that are `Apart` apart, from each lane to the same lane.
// A thread's ith value is at slots[i * Threads + its index]. The caller puts a barrier on each side
// of put().
template <int Peers, int Apart, int Threads>
struct Exchange {
  threadgroup float* slots;
  int index;

  static STEELKIT_FUNC constexpr int size(int fragments) {
    return Peers == 1 ? 0 : 2 * fragments * Threads;
  }

  STEELKIT_FUNC void put(int i, float value) const thread { slots[i * Threads + index] = value; }

  STEELKIT_FUNC float get(int i, int peer) const thread {
    const int own = uint(index) / (Apart * kLanes) % Peers;
    return slots[i * Threads + index + (peer - own) * Apart * kLanes];
  }

  template <int N>
  STEELKIT_FUNC void put(Fragments<N> values) const thread {
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * N; ++i) {
      put(i, values.get(i));
    }
  }

  // Every peer adds in the same order, so that they agree to the last bit.
  template <int N>
  STEELKIT_FUNC Fragments<N> sum() const thread {
    Fragments<N> sums;
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * N; ++i) {
      float total = get(i, 0);
      STEELKIT_UNROLL
      for (int peer = 1; peer < Peers; ++peer) {
        total += get(i, peer);
      }
      sums.set(i, total);
    }
    return sums;
  }

  template <int N>
  STEELKIT_FUNC Fragments<N> all_reduce(Fragments<N> own) const thread {
    synchronize();
    put(own);
    synchronize();
    return sum<N>();
  }
};

} // namespace attn
} // namespace steelkit
