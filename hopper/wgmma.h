// A warpgroup's 64 x N float32 accumulator, and the asynchronous MMA that feeds it.
//
// Layout: warp w holds rows 16 w to 16 w + 15. A lane's sums[4 j + 2 h + i] is at
// row lane / 4 + 8 h of those, and column 8 j + 2 (lane % 4) + i.
#pragma once

#include <steelkit/hopper/msl.h>
#include <steelkit/gemm/reductions.h>

// Inline PTX cannot loop over its operands, so each width spells out its registers.
#define STEELKIT_NAMES8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define STEELKIT_NAMES16 STEELKIT_NAMES8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STEELKIT_NAMES24 STEELKIT_NAMES16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define STEELKIT_NAMES32 STEELKIT_NAMES24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define STEELKIT_NAMES40 STEELKIT_NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define STEELKIT_NAMES48 STEELKIT_NAMES40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define STEELKIT_NAMES56 STEELKIT_NAMES48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define STEELKIT_NAMES64 STEELKIT_NAMES56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define STEELKIT_NAMES80 STEELKIT_NAMES64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define STEELKIT_NAMES96 STEELKIT_NAMES80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define STEELKIT_NAMES112 STEELKIT_NAMES96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define STEELKIT_NAMES128 STEELKIT_NAMES112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define STEELKIT_SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define STEELKIT_SUMS8(i) STEELKIT_SUMS4(i), STEELKIT_SUMS4(i + 4)
#define STEELKIT_SUMS16(i) STEELKIT_SUMS8(i), STEELKIT_SUMS8(i + 8)
#define STEELKIT_SUMS24(i) STEELKIT_SUMS16(i), STEELKIT_SUMS8(i + 16)
#define STEELKIT_SUMS32(i) STEELKIT_SUMS16(i), STEELKIT_SUMS16(i + 16)
#define STEELKIT_SUMS40(i) STEELKIT_SUMS32(i), STEELKIT_SUMS8(i + 32)
#define STEELKIT_SUMS48(i) STEELKIT_SUMS32(i), STEELKIT_SUMS16(i + 32)
#define STEELKIT_SUMS56(i) STEELKIT_SUMS32(i), STEELKIT_SUMS24(i + 32)
#define STEELKIT_SUMS64(i) STEELKIT_SUMS32(i), STEELKIT_SUMS32(i + 32)
#define STEELKIT_SUMS80(i) STEELKIT_SUMS64(i), STEELKIT_SUMS16(i + 64)
#define STEELKIT_SUMS96(i) STEELKIT_SUMS64(i), STEELKIT_SUMS32(i + 64)
#define STEELKIT_SUMS112(i) STEELKIT_SUMS64(i), STEELKIT_SUMS48(i + 64)
#define STEELKIT_SUMS128(i) STEELKIT_SUMS64(i), STEELKIT_SUMS64(i + 64)

#define STEELKIT_WGMMA_AS(type, n, count, inputs, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type           \
               " {" STEELKIT_NAMES##count "}, " inputs ";"                               \
               : STEELKIT_SUMS##count(0)                                                 \
               : __VA_ARGS__)
#define STEELKIT_WGMMA(n, count, inputs, ...)                \
  if constexpr (N == n && kIsBfloat<T>) {                    \
    STEELKIT_WGMMA_AS("bf16", n, count, inputs, __VA_ARGS__); \
  } else if constexpr (N == n) {                             \
    STEELKIT_WGMMA_AS("f16", n, count, inputs, __VA_ARGS__); \
  }

namespace steelkit::hopper {

STEELKIT_CONST int kWarpRows = 16;

// Where a lane's sums[i] lies: in which of its two rows, and in which column.
STEELKIT_FUNC constexpr int half_of(int i) { return i / 2 % 2; }
STEELKIT_FUNC constexpr int col_of(int i, int lane) { return lane % 4 * 2 + i / 4 * 8 + i % 2; }

using RowLanes = ShuffledLanes<1, 2>; // the four that share a row

template <typename T>
constexpr bool kIsBfloat = false;
template <>
constexpr bool kIsBfloat<__nv_bfloat16> = true;

// Two 16-bit floats in a register.
template <typename T>
STEELKIT_FUNC uint pack(float low, float high) {
  uint pair;
  if constexpr (kIsBfloat<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Until at most `Pending` committed groups are unfinished.
template <int Pending>
STEELKIT_FUNC void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <typename T, int N>
struct WarpgroupMMA {
  static_assert(sizeof(T) == 2, "wgmma operands must be float16 or bfloat16");

  float sums[N / 2] = {};

  // For sums that the first product overwrites: no instruction sets them.
  static STEELKIT_FUNC WarpgroupMMA unset() {
    WarpgroupMMA mma;
    STEELKIT_UNROLL
    for (float& sum : mma.sums) {
      asm volatile("" : "=f"(sum));
    }
    return mma;
  }

  STEELKIT_FUNC void arrive() {
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  // sums += A B over 16 steps of K, given Slab descriptors. Without `Keep`, sums = A B.
  template <bool KMajorA, bool KMajorB, bool Keep = true>
  STEELKIT_FUNC void add(ulong a, ulong b) {
    static_assert(N >= 32 && N <= 256 && N % (N > 128 ? 32 : 16) == 0,
                  "BN must be from 32 to 256, or half of that in a gated product");
#define STEELKIT_INPUTS "l"(a), "l"(b), "n"(int(Keep)), "n"(int(!KMajorA)), "n"(int(!KMajorB))
    STEELKIT_WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20", STEELKIT_INPUTS)
    STEELKIT_WGMMA(48, 24, "%24, %25, %26, 1, 1, %27, %28", STEELKIT_INPUTS)
    STEELKIT_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", STEELKIT_INPUTS)
    STEELKIT_WGMMA(80, 40, "%40, %41, %42, 1, 1, %43, %44", STEELKIT_INPUTS)
    STEELKIT_WGMMA(96, 48, "%48, %49, %50, 1, 1, %51, %52", STEELKIT_INPUTS)
    STEELKIT_WGMMA(112, 56, "%56, %57, %58, 1, 1, %59, %60", STEELKIT_INPUTS)
    STEELKIT_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", STEELKIT_INPUTS)
    STEELKIT_WGMMA(160, 80, "%80, %81, %82, 1, 1, %83, %84", STEELKIT_INPUTS)
    STEELKIT_WGMMA(192, 96, "%96, %97, %98, 1, 1, %99, %100", STEELKIT_INPUTS)
    STEELKIT_WGMMA(224, 112, "%112, %113, %114, 1, 1, %115, %116", STEELKIT_INPUTS)
    STEELKIT_WGMMA(256, 128, "%128, %129, %130, 1, 1, %131, %132", STEELKIT_INPUTS)
#undef STEELKIT_INPUTS
  }

  // The same with A in registers. a[2 j + h] is the pair of steps from
  // 8 j + 2 (lane % 4), in row lane / 4 + 8 h of the warp's.
  template <bool KMajorB = true>
  STEELKIT_FUNC void add(const uint (&a)[4], ulong b) {
#define STEELKIT_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(!KMajorB))
    STEELKIT_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", STEELKIT_INPUTS)
    STEELKIT_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", STEELKIT_INPUTS)
    STEELKIT_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", STEELKIT_INPUTS)
    STEELKIT_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", STEELKIT_INPUTS)
    STEELKIT_WGMMA(160, 80, "{%80, %81, %82, %83}, %84, 1, 1, 1, %85", STEELKIT_INPUTS)
    STEELKIT_WGMMA(192, 96, "{%96, %97, %98, %99}, %100, 1, 1, 1, %101", STEELKIT_INPUTS)
    STEELKIT_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", STEELKIT_INPUTS)
#undef STEELKIT_INPUTS
  }

  // Neither may have wgmmas in flight.
  STEELKIT_FUNC void add_scaled(const WarpgroupMMA& other, float scale) {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      sums[i] += scale * other.sums[i];
    }
  }

  STEELKIT_FUNC void commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int Pending>
  STEELKIT_FUNC void wait() {
    wait_for_wgmmas<Pending>();
    pin();
  }

  // The compiler cannot see that wgmma writes late: keep it from moving the sums across here.
  STEELKIT_FUNC void pin() {
    STEELKIT_UNROLL
    for (float& sum : sums) {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
};

} // namespace steelkit::hopper
