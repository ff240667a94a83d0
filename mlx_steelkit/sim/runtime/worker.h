// A worker runs one threadgroup at a time, with a fiber for each of its threads.
//
// It lives at the start of an aligned arena that also holds the fibers' stacks, so
// masking the stack pointer finds it, with no thread-local storage.

#pragma once

#include <pthread.h>
#include <setjmp.h>

#include "job.h"

namespace __sim {

constexpr u64 kArenaBytes = 1ul << 29;
constexpr u64 kStacksOffset = 1ul << 24;
constexpr u64 kStackBytes = 1ul << 18;  // including the guard
constexpr u64 kGuardBytes = 1ul << 16;
constexpr u32 kThreadgroupCapacity = 1 << 16;  // 32 KB, and padding between variables
constexpr u32 kMaxDepth = 62;
constexpr u32 kSlots = 256;  // matrices for one switch; see compiler/batching.py
constexpr int kMaxTile = 512;  // rows or columns of a tensor operation

constexpr u32 kWrites = 1, kAtomic = 2, kReads = 4;  // as in compiler/instrument.py
constexpr u32 kOrdersDevice = 1, kOrdersThreadgroup = 2;  // mem_flags

// Why a fiber is suspended. Between lanes on equal paths, the earlier reason goes first.
enum class Wait : u32 {
  shuffle,
  ballot,
  combine,
  uniform,
  simd_barrier,
  group_barrier,
  mma,
  simd_gather,
  group_gather,
  finished,
};

// An operand or a result of an MMA, row-major. Each lane owns one pair.
struct alignas(64) Slot {
  Pair pairs[kLanes];
};

// The slots of d = a b + c.
struct Product {
  u8 a, b, c, d;
};

// The row-major operands of a tensor operation.
struct alignas(64) Tiles {
  float left[kMaxTile * kMaxTile], right[kMaxTile * kMaxTile];
  union {
    float sums[kMaxTile * kMaxTile];
    int integer_sums[kMaxTile * kMaxTile];
  };
};

struct alignas(64) Fiber {
  void* stack_pointer;
  Fiber* next;  // the next lane to run before the scheduler is needed
  u64 operand, result;
  Pair* operands;  // this lane's pair in its simdgroup's first Slot
  Wait wait;
  u32 detail;  // source lane, mem_flags, a packed Combine or a count of MMAs
  u32 index;
  u32 line;  // the last source line known to have run
  u32 depth;
  bool reached_end;
};

// Where a thread is in the program: the calls and loop iterations that enclose it,
// outermost first. The order of paths is the order in which a simdgroup executes them.
using Path = u64[kMaxDepth];

// Accesses are stamped with `now`, which advances at each barrier.
struct Clock {
  u32 now, group_fence, simd_fence[kMaxThreads / kLanes];
};

struct Access {
  u32 time, line;
  u16 thread;
  bool atomic;
};

// The history of one granule of threadgroup memory. Two readers are enough to find a
// race: the latest, and one that the latest is not ordered after.
struct History {
  Access write, read, earlier_read;
};

struct Worker {
  Fiber* current;
  Job* job;
  Report* report;
  u64 group;
  u32 position[3], size[3], threads;
  u32 at_barrier[kMaxThreads / kLanes];  // each simdgroup's lanes that the next release resumes
  Fiber* ready[kMaxThreads / kLanes];    // each simdgroup's chain of lanes that can run now
  u32 guarded_stacks;
  bool gathering;  // the current fiber may touch the other fibers' stacks

  Slot slots[kMaxThreads / kLanes][kSlots];
  Tiles tiles;
  u64 gathered[kMaxThreads];
  Fiber fibers[kMaxThreads];
  Path paths[kMaxThreads];

  Clock device_clock, threadgroup_clock;
  u32 group_began;
  u8 granule[kMaxVariables];
  History history[kThreadgroupCapacity];
  alignas(4096) u8 threadgroup_memory[kThreadgroupCapacity];

  pthread_t thread;
  volatile bool running;
  sigjmp_buf exit;
  void* host_stack_pointer;
  alignas(64) u8 signal_stack[1 << 18];

  u64 stack_base(u32 thread) const {
    return u64(this) + kStacksOffset + thread * kStackBytes;
  }
};

static_assert(sizeof(Worker) <= kStacksOffset);
static_assert(kStacksOffset + kMaxThreads * kStackBytes <= kArenaBytes);

// Valid on a fiber's stack or the signal stack.
inline Worker& this_worker() {
  u64 stack_pointer;
#if defined(__x86_64__)
  asm("mov %%rsp, %0" : "=r"(stack_pointer));
#else
  asm("mov %0, sp" : "=r"(stack_pointer));
#endif
  return *reinterpret_cast<Worker*>(stack_pointer & ~(kArenaBytes - 1));
}

// Records a fault of the current fiber and abandons the launch. Callers fill in the rest.
[[noreturn]] void fail(Worker& worker, FaultKind kind);

// scheduler.cpp
void run_threadgroup(Worker& worker, u64 group);

// lanes.cpp: completes the operation that the lanes in `active` wait on.
void multiply_matrices(Worker& worker, Fiber* lanes);
void exchange(Worker& worker, Fiber* lanes, u32 active);

// memory.cpp
u64 access(u64 pointer, u32 size, u32 mode);  // one element, as the current thread
u64 untagged(const Worker& worker, u64 pointer);  // with no check or count
void reset_history(Worker& worker);
void begin_history(Worker& worker);
void fence(Worker& worker, Scope scope, u32 flags);

} // namespace __sim

// counting.cpp
extern "C" void __sim_touch(__sim::u64 address, __sim::u64 size, bool writes);
extern "C" void __sim_check_store(__sim::u64 address, __sim::u64 size);
