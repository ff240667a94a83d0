// How a threadgroup's simdgroups share a tile of attention.
//
// A strip is 8 of the tile's rows. A team is WN simdgroups that work on one strip, and share out
// the columns of a head too wide for one lane's registers. There are WM teams. Where that is more
// than the strips, as in decoding, the kWays teams of a strip share out the lines of each block.
//
// Layout: a strip's scores are fragments of 8 x 8.
// Bounds: only the caller's threadgroup storage is touched.
#pragma once

#include <steelkit/attn/loader.h>
#include <steelkit/gemm/mma.h>

namespace steelkit {
namespace attn {

// A lane's place in its tile.
template <typename Shape>
struct Seat {
  STEELKIT_CONST int kWays = Shape::WM * Fragment::kSize / Shape::BM;
  // A team's share of a block, in fragments.
  STEELKIT_CONST int kFragments = Shape::BN / (kWays * Fragment::kSize);

  static_assert(Shape::BM % Fragment::kSize == 0, "BM must be a multiple of 8");
  static_assert(kWays * Shape::BM == Shape::WM * Fragment::kSize, "BM must divide 8 * WM");
  static_assert(Shape::BN % (kWays * Fragment::kSize) == 0, "each team needs 8 lines of a block");

  int lane;
  int member; // of the team
  int way;
  int row; // of the tile

  static STEELKIT_FUNC Seat of(Worker worker) {
    const uint team = uint(worker.simdgroup) / Shape::WN;
    return {
        worker.lane, int(uint(worker.simdgroup) % Shape::WN), int(team % kWays),
        int(team / kWays) * Fragment::kSize + Fragment::row(worker.lane)};
  }

  // The first line, within a block, of the team's nth fragment.
  STEELKIT_FUNC int first_line(int n) const thread {
    return (way * kFragments + n) * Fragment::kSize;
  }

  // The line of the lane's ith score.
  STEELKIT_FUNC int line(int i) const thread {
    return first_line(i / 2) + Fragment::col(lane) + i % 2;
  }

  // True for one of the threads that share a row.
  STEELKIT_FUNC bool leads() const thread { return (member | way | Fragment::col(lane)) == 0; }
};

// A strip's 8 x 8N matrix. A lane has 2N values of one row, which three other lanes share.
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

STEELKIT_FUNC float highest_in_row(float x) {
  x = metal::fmax(x, metal::simd_shuffle_xor(x, ushort(1)));
  return metal::fmax(x, metal::simd_shuffle_xor(x, ushort(8)));
}

STEELKIT_FUNC float sum_of_row(float x) {
  x += metal::simd_shuffle_xor(x, ushort(1));
  return x + metal::simd_shuffle_xor(x, ushort(8));
}

// Passes values among `Peers` simdgroups that are `Apart` apart, from each lane to the same lane.
// A thread's ith value is at slots[i * Threads + its index]. As with a Panel, the caller puts a
// barrier on each side of post().
template <int Peers, int Apart, int Threads>
struct Exchange {
  threadgroup float* slots;
  int index;

  static STEELKIT_FUNC constexpr int size(int fragments) {
    return Peers == 1 ? 0 : 2 * fragments * Threads;
  }

  STEELKIT_FUNC void post(int i, float value) const thread { slots[i * Threads + index] = value; }

  STEELKIT_FUNC float posted(int i, int peer) const thread {
    const int own = uint(index) / (Apart * kLanes) % Peers;
    return slots[i * Threads + index + (peer - own) * Apart * kLanes];
  }

  template <int N>
  STEELKIT_FUNC void post(Fragments<N> values) const thread {
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * N; ++i) {
      post(i, values.get(i));
    }
  }

  // In one order for all peers, so that they agree to the last bit.
  template <int N>
  STEELKIT_FUNC Fragments<N> sum() const thread {
    Fragments<N> sums;
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * N; ++i) {
      float total = posted(i, 0);
      STEELKIT_UNROLL
      for (int peer = 1; peer < Peers; ++peer) {
        total += posted(i, peer);
      }
      sums.set(i, total);
    }
    return sums;
  }

  template <int N>
  STEELKIT_FUNC Fragments<N> added_up(Fragments<N> own) const thread {
    synchronize();
    post(own);
    synchronize();
    return sum<N>();
  }
};

} // namespace attn
} // namespace steelkit
