// A warp's synchronous MMAs, on operands that are pairs of 16-bit floats in registers.
//
// Layout: the four sums are as those of eight columns in wgmma.h.
#pragma once

#include <steelkit/hopper/wgmma.h>

#define STEELKIT_MMA_AS(type, k, inputs, ...)                                     \
  asm volatile("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type ".f32"  \
               " {%0, %1, %2, %3}, " inputs ", {%0, %1, %2, %3};"                 \
               : STEELKIT_SUMS4(0)                                                \
               : __VA_ARGS__)
#define STEELKIT_MMA(...)                 \
  if constexpr (kIsBfloat<T>) {           \
    STEELKIT_MMA_AS("bf16", __VA_ARGS__); \
  } else {                                \
    STEELKIT_MMA_AS("f16", __VA_ARGS__);  \
  }

namespace steelkit::hopper {

// 16 x 8 sums += a (16 x 16) times b (16 x 8).
template <typename T>
STEELKIT_FUNC void mma_sync(float (&sums)[4], const uint (&a)[4], uint b0, uint b1) {
  STEELKIT_MMA(
      16, "{%4, %5, %6, %7}, {%8, %9}",
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
}

// 16 x 8 sums += a (16 x 8) times b (8 x 8).
template <typename T>
STEELKIT_FUNC void mma_sync(float* sums, const uint (&a)[2], uint b) {
  STEELKIT_MMA(8, "{%4, %5}, {%6}", "r"(a[0]), "r"(a[1]), "r"(b))
}

} // namespace steelkit::hopper

#undef STEELKIT_MMA
#undef STEELKIT_MMA_AS
