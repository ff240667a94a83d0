// The few lines that let CUDA read the shared MSL. Include it first.
#pragma once

// CUDA has one address space. Functions need no __device__: MLX makes that the default.
#define device
#define thread
#define threadgroup
#define constant

#define STEELKIT_FUNC __forceinline__
#define STEELKIT_CALLED __noinline__
#define STEELKIT_PRECISE(name) ::name##f
#define STEELKIT_EXACT(name) ::name##f
#define STEELKIT_CONST static constexpr
#define STEELKIT_UNROLL _Pragma("unroll")
#define STEELKIT_ROLLED _Pragma("unroll 1")
#define STEELKIT_STREAMING _Pragma("unroll 4")
#define STEELKIT_PRAGMA(text) _Pragma(#text)
#define STEELKIT_SHARING(count) STEELKIT_PRAGMA(unroll((count) <= 16 ? 16 : 4))
#define STEELKIT_RUN_ALIGNMENT(T, N) (sizeof(T) * (N))

#define threadgroup_position_in_grid blockIdx
#define threadgroups_per_grid make_uint3(gridDim.x, gridDim.y, gridDim.z)
// The shuffle tells the compiler that the value is the same across the warp.
#define simdgroup_index_in_threadgroup __shfl_sync(~0u, threadIdx.x / 32, 0)
#define thread_index_in_simdgroup (threadIdx.x % 32)

namespace steelkit {

using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;

using half = __half;
using bfloat = __nv_bfloat16;

template <typename To, typename From>
STEELKIT_FUNC To as_type(From bits) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To value;
  memcpy(&value, &bits, sizeof(To));
  return value;
}

STEELKIT_FUNC int this_lane() { return thread_index_in_simdgroup; }
STEELKIT_FUNC uint ballot(bool vote) { return __ballot_sync(~0u, vote); }

namespace metal {

STEELKIT_FUNC uint clz(uint bits) { return __clz(bits); }
STEELKIT_FUNC uint ctz(uint bits) { return __clz(__brev(bits)); }

template <bool Condition, typename A, typename B>
struct conditional {
  using type = A;
};
template <typename A, typename B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool Condition, typename A, typename B>
using conditional_t = typename conditional<Condition, A, B>::type;

namespace fast {

STEELKIT_FUNC float divide(float x, float y) {
  return __fdividef(x, y);
}

STEELKIT_FUNC float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

} // namespace fast

enum class mem_flags { mem_none, mem_threadgroup };

STEELKIT_FUNC void threadgroup_barrier(mem_flags) {
  __syncthreads();
}

STEELKIT_FUNC float simd_shuffle_xor(float value, ushort mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

STEELKIT_FUNC float simd_shuffle(float value, ushort lane) {
  return __shfl_sync(~0u, value, lane);
}

STEELKIT_FUNC int simd_shuffle(int value, ushort lane) {
  return __shfl_sync(~0u, value, lane);
}

STEELKIT_FUNC float simd_max(float value) {
  STEELKIT_UNROLL
  for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, simd_shuffle_xor(value, distance));
  }
  return value;
}

STEELKIT_FUNC uint simd_max(uint value) {
  return __reduce_max_sync(~0u, value);
}

STEELKIT_FUNC float simd_sum(float value) {
  STEELKIT_UNROLL
  for (int distance = 16; distance > 0; distance /= 2) {
    value += simd_shuffle_xor(value, distance);
  }
  return value;
}

} // namespace metal

// What `threadgroup Storage storage;` is in MSL. Past 48 KB the launch has to supply the memory.
template <typename Storage>
STEELKIT_FUNC Storage& shared_storage() {
  if constexpr (sizeof(Storage) <= 48 * 1024) {
    __shared__ Storage storage;
    return storage;
  } else {
    extern __shared__ __align__(1024) char launch_memory[];
    return *reinterpret_cast<Storage*>(launch_memory);
  }
}

} // namespace steelkit
