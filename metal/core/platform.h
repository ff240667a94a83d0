// The spellings that differ between Metal and CUDA. hopper/msl.h holds the other column.
#pragma once

#ifndef __CUDACC__
#include <metal_stdlib>

#define STEELKIT_FUNC inline __attribute__((always_inline))
// For a function too long to be copied into every use.
#define STEELKIT_CALLED __attribute__((noinline))
#define STEELKIT_PRECISE(name) metal::precise::name
// For a function whose result is the same in every math mode.
#define STEELKIT_EXACT(name) metal::name
#define STEELKIT_CONST static constant constexpr const
#define STEELKIT_UNROLL _Pragma("clang loop unroll(full)")
#define STEELKIT_ROLLED _Pragma("clang loop unroll(disable)")
// A loop bound by memory latency. Apple's GPUs hide it with occupancy, and have 12 KB for code.
#define STEELKIT_STREAMING STEELKIT_ROLLED
// The same, for `count` steps whose loads its other copies repeat. Unrolled, they would share them.
#define STEELKIT_SHARING(count) STEELKIT_ROLLED
// Apple's GPUs load a run of elements from any element's address.
#define STEELKIT_RUN_ALIGNMENT(T, N) sizeof(T)
#endif

namespace steelkit {

STEELKIT_CONST int kLanes = 32;

STEELKIT_FUNC float neg_inf() { return as_type<float>(0xFF800000u); }
STEELKIT_FUNC float quiet_nan() { return as_type<float>(0x7FC00000u); }

// Neither overflows nor goes through 64 bits. Needs n >= 0.
STEELKIT_FUNC constexpr int ceil_div(int n, int d) {
  return n / d + (n % d != 0);
}

STEELKIT_FUNC constexpr int lesser(int a, int b) {
  return a < b ? a : b;
}

STEELKIT_FUNC constexpr int greater(int a, int b) {
  return a < b ? b : a;
}

STEELKIT_FUNC constexpr int power_of_two_from(int n) {
  return n <= 1 ? 1 : 2 * power_of_two_from(ceil_div(n, 2));
}

// An integer of any type, brought into [-1, limit].
template <typename Int>
STEELKIT_FUNC int clamped(Int value, int limit) {
  return value < Int(0) ? -1 : uint64_t(value) > uint64_t(limit) ? limit : int(value);
}

struct Quotient {
  uint whole;
  uint rest;
};

// An Apple GPU has no integer divider, and a branch is far cheaper than the routine.
STEELKIT_FUNC Quotient divided(uint n, uint d) {
#ifndef __CUDACC__
  if (n < d || d == 1) {
    return {n < d ? 0 : n, n < d ? n : 0};
  }
#endif
  return {n / d, n % d};
}

// Who is running: threadgroup `group` of `groups`, and the thread's place in it.
struct Worker {
  int group;
  int groups;
  int simdgroup;
  int lane;

  STEELKIT_FUNC int index() const thread {
    return simdgroup * kLanes + lane;
  }

  // The threadgroup's tile after `tile`, which may be past the last.
  STEELKIT_FUNC int next(int tile) const thread {
    return groups ? tile + groups : 0x7FFFFFFF;
  }

  // A promise that every tile has a threadgroup. The loop over tiles then compiles away, and with
  // it the registers that would carry set-up and store addresses through the main loop.
  STEELKIT_FUNC Worker for_one_tile() const thread {
    return {group, 0, simdgroup, lane};
  }
};

// From the kernel's attributes. The grid's x and y axes are walked as one.
STEELKIT_FUNC Worker make_worker(uint3 group, uint3 groups, uint simdgroup, uint lane) {
  return {int(group.y * groups.x + group.x), int(groups.x * groups.y), int(simdgroup), int(lane)};
}

// For a search that a whole simdgroup shares: each lane tests one candidate, and all get the bits.
#ifndef __CUDACC__
STEELKIT_FUNC int this_lane() { return metal::simd_prefix_exclusive_sum(1); }
STEELKIT_FUNC uint ballot(bool vote) { return uint(ulong(metal::simd_ballot(vote))); }
#endif

} // namespace steelkit
