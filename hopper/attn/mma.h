// Attention's two products on wgmma, and the store of their result. In Q K^T both operands are in
// shared memory (SS). In P V the left one is in registers (RS).
//
// Layout: as in hopper/wgmma.h. Packed in pairs, an accumulator has the layout of the next
// product's left operand, so P stays in registers.
#pragma once

#include <steelkit/hopper/attn/shared_tile.h>
#include <steelkit/hopper/wgmma.h>

namespace steelkit::hopper {

// A consumer thread's coordinates in its tile. Each warp has one of WM row groups of 16 rows, and
// one of WN dim slices. Four adjacent warps make a warpgroup.
template <typename Shape>
struct ThreadCoord {
  static_assert(Shape::BM == kWarpRows * Shape::WM && Shape::BM % 64 == 0 && Shape::kThreads <= 256,
                "WM must be 4 warps for each 64 rows of BM, and WM * WN at most 8");

  // The columns of a dim slice.
  static STEELKIT_FUNC constexpr int slice_width(int dim) {
    return rounded_up(ceil_div(dim, Shape::WN), 64);
  }

  int warp;
  int lane;

  // The warpgroup's first row, one of the lane's two rows, and its dim slice's first column.
  STEELKIT_FUNC int top() const { return warp % Shape::WM / 4 * 64; }
  STEELKIT_FUNC int row(int half) const {
    return warp % Shape::WM * kWarpRows + lane / 4 + 8 * half;
  }
  STEELKIT_FUNC int left(int dim) const {
    return Shape::WN > 1 ? warp / Shape::WM * slice_width(dim) : 0;
  }
};

// S = A B^T, or += with `Accumulate`. `a` and `b` come from SharedTile::start().
template <typename A, typename B, bool Accumulate = false, typename MMA>
STEELKIT_FUNC void mma_ss(MMA& mma, uint a, uint b) {
  mma.template add<true, true, Accumulate>(A::k_major(a, 0), B::k_major(b, 0));
  STEELKIT_UNROLL
  for (int col = 16; col < A::kDim; col += 16) {
    mma.template add<true, true>(A::k_major(a, col), B::k_major(b, col));
  }
}

// A warpgroup's 64 x N block of P or dS, rounded to T.
//
// Pack it anew for each product. ptxas 13.0 can overwrite an operand that a loop only reads.
template <typename T, int N>
struct RegisterOperand {
  uint pairs[N / 16][4];

  STEELKIT_FUNC void set(int pair, float low, float high) {
    pairs[pair / 4][pair % 4] = pack<T>(low, high);
    asm volatile("" : "+r"(pairs[pair / 4][pair % 4])); // pack it before wgmma's fence
  }

  STEELKIT_FUNC void convert(const float (&values)[N / 2]) {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      pairs[i / 4][i % 4] = pack<T>(values[2 * i], values[2 * i + 1]);
      asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory"); // pack it before wgmma's fence
    }
  }

  // O += P B
  template <typename B, typename MMA>
  STEELKIT_FUNC void mma_rs(MMA& mma, uint b) const {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 16; ++i) {
      mma.template add<false>(pairs[i], B::mn_major(b, 16 * i));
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
