// Attention's two products on wgmma, and the way out for their sums.
//
// Layout: a lane has two of its warp's 16 rows. Its sums[i] is in half_of(i) of them, at col_of(i).
// Packed in pairs, those sums are the next product's left operand, so scores stay in registers.
#pragma once

#include <steelkit/hopper/attn/panels.h>
#include <steelkit/hopper/wgmma.h>

namespace steelkit::hopper {

STEELKIT_FUNC constexpr int half_of(int i) { return i / 2 % 2; }
STEELKIT_FUNC constexpr int col_of(int i, int lane) { return lane % 4 * 2 + i / 4 * 8 + i % 2; }

// Where a consumer thread stands. WM warps lie down a tile's rows, and WN share each row's columns.
template <typename Shape>
struct Seat {
  static_assert(Shape::BM == kWarpRows * Shape::WM && Shape::BM % 64 == 0 && Shape::kThreads <= 256,
                "WM must be 4 warps for each 64 rows of BM, and WM * WN at most 8");

  // The columns of a warpgroup's sums.
  static STEELKIT_FUNC constexpr int share(int dim) {
    return rounded_up(ceil_div(dim, Shape::WN), 64);
  }

  int warp;
  int lane;

  STEELKIT_FUNC int top() const { return warp % Shape::WM / 4 * 64; } // of the warpgroup
  STEELKIT_FUNC int row(int half) const {
    return warp % Shape::WM * kWarpRows + lane / 4 + 8 * half;
  }
  STEELKIT_FUNC int left(int dim) const {
    return Shape::WN > 1 ? warp / Shape::WM * share(dim) : 0;
  }
};

// sums = kept visited^T, or += with `Keep`. `kept` and `visited` are Panels::start.
template <typename Kept, typename Visited, bool Keep = false, typename MMA>
STEELKIT_FUNC void multiply_across(MMA& mma, uint kept, uint visited) {
  mma.template add<true, true, Keep>(Kept::across(kept, 0), Visited::across(visited, 0));
  STEELKIT_UNROLL
  for (int col = 16; col < Kept::kDim; col += 16) {
    mma.template add<true, true>(Kept::across(kept, col), Visited::across(visited, col));
  }
}

// A warpgroup's 64 x N weights, rounded to T.
template <typename T, int N>
struct PackedWeights {
  uint pairs[N / 16][4];

  STEELKIT_FUNC void take(const float (&weights)[N / 2]) {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      pairs[i / 4][i % 4] = pack<T>(weights[2 * i], weights[2 * i + 1]);
      asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory"); // settled before wgmma's fence
    }
  }

  // sums += weights visited
  template <typename Visited, typename MMA>
  STEELKIT_FUNC void multiply_down(MMA& mma, uint visited) const {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 16; ++i) {
      mma.template add<false>(pairs[i], Visited::down(visited, 16 * i));
    }
  }
};

// Writes one of a lane's two rows, times `factor`, up to column `cols`. The whole warp calls it.
template <typename U, int Count>
STEELKIT_FUNC void
store_row(U* to, const float (&sums)[Count], int half, float factor, int cols, int lane) {
  STEELKIT_UNROLL
  for (int first = 2 * half; first < Count; first += 16) {
    uint pairs[4];
    STEELKIT_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int i = first + 4 * j;
      if constexpr (sizeof(U) == 2) {
        pairs[j] = pack<U>(factor * sums[i], factor * sums[i + 1]);
      } else if (col_of(i, lane) < cols) {
        *reinterpret_cast<float2*>(to + col_of(i, lane)) = {factor * sums[i], factor * sums[i + 1]};
      }
    }
    if constexpr (sizeof(U) == 2) {
      // The row's four lanes transpose their pairs, so that each has 16 adjacent bytes.
      STEELKIT_UNROLL
      for (int step = 0; step < 4; ++step) {
        const int distance = 1 + step / 2;
        const int low = step % 2 * (3 - distance);
        const bool upper = lane & distance;
        const uint got = __shfl_xor_sync(~0u, upper ? pairs[low] : pairs[low + distance], distance);
        pairs[low] = upper ? got : pairs[low];
        pairs[low + distance] = upper ? pairs[low + distance] : got;
      }
      const int col = first / 16 * 32 + lane % 4 * 8;
      if (col < cols) {
        *reinterpret_cast<uint4*>(to + col) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}

} // namespace steelkit::hopper
