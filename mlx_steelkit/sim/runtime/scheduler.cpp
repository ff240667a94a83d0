// Runs a threadgroup. Each lane runs until it needs other lanes, then hands over to the
// next. The last one completes the operation that comes first in the program and resumes
// the lanes that waited on it.
//
// Checked, a simdgroup runs until all of it is at a threadgroup barrier. Unchecked, simdgroups
// also take turns at each shuffle or reduction. That is nearer to a GPU's pace, so a racy kernel
// that gets away with it on a Mac usually gives the same answer here.

#include <string.h>
#include <sys/mman.h>

#include "worker.h"

extern "C" __sim::u64 __sim_switch(void** from, void* to, __sim::u64 result);

namespace __sim {
namespace {

constexpr u32 kAllLanes = ~0u;

u32 smaller(u32 a, u32 b) {
  return a < b ? a : b;
}

// Negative if `a` is earlier in the program than `b`, and zero if they are together.
int compare_paths(const Worker& worker, const Fiber& a, const Fiber& b) {
  const u64 *left = worker.paths[a.index], *right = worker.paths[b.index];
  for (u32 i = 0, shared = smaller(smaller(a.depth, b.depth), kMaxDepth); i < shared; i++) {
    if (left[i] != right[i]) return left[i] < right[i] ? -1 : 1;
  }
  // Unchecked kernels keep no paths for operations that all lanes reach, which then go last.
  if (a.depth != b.depth) return a.depth > b.depth ? -1 : 1;
  return int(a.wait) - int(b.wait);
}

[[noreturn]] void diverged(Worker& worker, Fiber& waiting, const Fiber* absent) {
  if (absent) {
    u32 line = absent->wait == Wait::finished ? 0 : absent->line;
    worker.report->fault.other = {worker.group, absent->index, line, 0};
  }
  worker.current = &waiting;
  bool barrier = waiting.wait == Wait::group_barrier || waiting.wait == Wait::simd_barrier;
  fail(worker, barrier ? FaultKind::divergent_barrier : FaultKind::divergent_collective);
}

// A thread that returned early no longer counts at a barrier. One that went round it does,
// unless the barrier orders no memory: MLX's own gemv has those in divergent branches.
bool excused(const Fiber& absent, const Fiber& waiting) {
  if (waiting.wait != Wait::group_barrier && waiting.wait != Wait::simd_barrier) return false;
  return waiting.detail == 0 || (absent.wait == Wait::finished && !absent.reached_end);
}

struct Simdgroup {
  Fiber* lanes;
  u32 count;

  Simdgroup(Worker& worker, u32 thread) {
    u32 base = thread & ~(kLanes - 1);
    lanes = worker.fibers + base;
    count = smaller(kLanes, worker.threads - base);
  }
};

// The usual case, which needs no ordering: a whole simdgroup waits at one place.
bool is_converged(const Worker& worker, Simdgroup simd) {
  const Fiber& first = *simd.lanes;
  if (simd.count < kLanes || first.wait == Wait::finished) return false;
  for (u32 lane = 1; lane < kLanes; lane++) {
    if (simd.lanes[lane].wait != first.wait || simd.lanes[lane].depth != first.depth) return false;
  }
  const Path* paths = worker.paths + first.index;
  u64 difference = 0;
  for (u32 i = 0; i < smaller(first.depth, kMaxDepth); i++) {
    for (u32 lane = 1; lane < kLanes; lane++) difference |= paths[lane][i] ^ paths[0][i];
  }
  return !difference;
}

// The lanes that are earliest in the program, as a mask. The others wait for them.
u32 active_lanes(const Worker& worker, Simdgroup simd) {
  if (is_converged(worker, simd)) return kAllLanes;
  const Fiber* first = nullptr;
  u32 active = 0;
  for (u32 lane = 0; lane < simd.count; lane++) {
    if (simd.lanes[lane].wait == Wait::finished) continue;
    int order = first ? compare_paths(worker, simd.lanes[lane], *first) : -1;
    if (order < 0) first = &simd.lanes[lane], active = 0;
    if (order <= 0) active |= 1u << lane;
  }
  return active;
}

void require_all(Worker& worker, Simdgroup simd, u32 active, Fiber& waiting) {
  if (active == kAllLanes) return;
  for (u32 lane = 0; lane < simd.count; lane++) {
    bool absent = !(active >> lane & 1);
    if (absent && !excused(simd.lanes[lane], waiting)) diverged(worker, waiting, &simd.lanes[lane]);
  }
}

// Links the lanes in `active`, and returns the first.
Fiber* chain(Fiber* lanes, u32 active) {
  if (active == kAllLanes) {
    for (u32 lane = 0; lane < kLanes - 1; lane++) lanes[lane].next = &lanes[lane + 1];
    lanes[kLanes - 1].next = nullptr;
    return lanes;
  }
  Fiber* first = nullptr;
  for (int lane = kLanes - 1; lane >= 0; lane--) {
    if (active >> lane & 1) {
      lanes[lane].next = first;
      first = &lanes[lane];
    }
  }
  return first;
}

// Takes the ready lanes of the first simdgroup that has any, going round from `start`.
Fiber* take_ready(Worker& worker, u32 start) {
  for (u32 i = 0, count = (worker.threads + kLanes - 1) / kLanes; i < count; i++) {
    Fiber*& ready = worker.ready[(start + i) % count];
    if (Fiber* first = ready) {
      ready = nullptr;
      return first;
    }
  }
  return nullptr;
}

// Readies the lanes that wait for the whole threadgroup, and takes the first simdgroup's.
Fiber* pass_barrier(Worker& worker) {
  for (u32 simd = 0; simd * kLanes < worker.threads; simd++) {
    worker.ready[simd] = chain(worker.fibers + simd * kLanes, worker.at_barrier[simd]);
  }
  return take_ready(worker, 0);
}

void gather(Worker& worker, Fiber* fibers, u32 count) {
  for (u32 i = 0; i < count; i++) {
    worker.gathered[i] = fibers[i].operand;
    fibers[i].result = 0;
  }
  fibers[0].result = u64(worker.gathered);
  worker.gathering = true;
}

// Every simdgroup is finished or waits for the whole threadgroup.
Fiber* release_threadgroup(Worker& worker) {
  Fiber* first = pass_barrier(worker);
  if (!first) return nullptr;

  if (worker.job->checked || first->wait == Wait::group_gather) {
    for (u32 thread = 0; thread < worker.threads; thread += kLanes) {
      Simdgroup simd(worker, thread);
      u32 active = worker.at_barrier[thread / kLanes];
      require_all(worker, simd, active, *first);
      const Fiber* leader = active ? &simd.lanes[__builtin_ctz(active)] : first;
      if (compare_paths(worker, *first, *leader) != 0) diverged(worker, *first, leader);
    }
  }
  if (first->wait == Wait::group_gather) {
    gather(worker, worker.fibers, worker.threads);
  } else {
    worker.report->barriers++;
    fence(worker, Scope::group, first->detail);
  }
  return first;
}

// Completes a simdgroup's earliest operation, unless that needs the whole threadgroup.
// Returns its lanes if they are to go on at once.
Fiber* release_lanes(Worker& worker, Simdgroup simd) {
  u32 active = active_lanes(worker, simd);
  Fiber& first = simd.lanes[active ? __builtin_ctz(active) : 0];
  switch (first.wait) {
    case Wait::finished:
    case Wait::group_barrier:
    case Wait::group_gather:
      worker.at_barrier[first.index / kLanes] = active;
      return nullptr;
    case Wait::simd_barrier:
      if (worker.job->checked) require_all(worker, simd, active, first);
      fence(worker, Scope::simd, first.detail);
      break;
    case Wait::mma:
    case Wait::simd_gather:
      require_all(worker, simd, active, first);
      if (simd.count < kLanes) diverged(worker, first, nullptr);
      if (first.wait == Wait::mma) multiply_matrices(worker, simd.lanes);
      else gather(worker, simd.lanes, kLanes);
      break;
    default:
      exchange(worker, simd.lanes, active);
      if (worker.job->checked) break;
      worker.ready[first.index / kLanes] = chain(simd.lanes, active);
      return nullptr;
  }
  return chain(simd.lanes, active);
}

// The inner loop of a GEMM: all lanes are at an MMA, and still chained from the last one.
bool is_repeated_mma(const Fiber* lanes) {
  for (u32 lane = 0; lane < kLanes - 1; lane++) {
    if (lanes[lane].wait != Wait::mma || lanes[lane].next != &lanes[lane + 1]) return false;
  }
  return lanes[kLanes - 1].wait == Wait::mma;
}

[[gnu::noinline]] u64 schedule(Worker& worker, Fiber& self) {
  Simdgroup simd(worker, self.index);
  Fiber* next = simd.lanes;
  if (!worker.job->checked && simd.count == kLanes && is_repeated_mma(simd.lanes)) {
    multiply_matrices(worker, simd.lanes);
  } else {
    next = release_lanes(worker, simd);
    if (!next) next = take_ready(worker, self.index / kLanes + 1);
    if (!next) next = release_threadgroup(worker);
    if (!next) return __sim_switch(&self.stack_pointer, worker.host_stack_pointer, 0);
  }
  if (next == &self) return self.result;
  worker.current = next;
  return __sim_switch(&self.stack_pointer, next->stack_pointer, next->result);
}

[[gnu::always_inline]] inline u64 suspend(Wait wait, u64 operand = 0, u32 detail = 0) {
  Worker& worker = this_worker();
  Fiber& self = *worker.current;
  self.wait = wait;
  self.operand = operand;
  self.detail = detail;
  worker.gathering = false;
  Fiber* next = self.next;
  if (!next) return schedule(worker, self);
  worker.current = next;
  return __sim_switch(&self.stack_pointer, next->stack_pointer, next->result);
}

void fiber_main() {
  this_worker().job->entry();
  suspend(Wait::finished);
}

// A stack from which __sim_switch "returns" into fiber_main.
void* fresh_stack(const Worker& worker, u32 thread) {
  // Staggered, or the tops of all stacks would share a few cache sets.
  u64 top = worker.stack_base(thread) + kStackBytes - thread % kLanes * 1216;
#if defined(__x86_64__)
  constexpr u32 words = 8, return_address = 6;
#else
  constexpr u32 words = 20, return_address = 19;
#endif
  u64* frame = reinterpret_cast<u64*>(top) - words;
  memset(frame, 0, words * sizeof(u64));
  frame[return_address] = u64(&fiber_main);
  return frame;
}

// With lane bits b4..b0, a lane holds row 4 b4 + 2 b2 + b1 from column 4 b3 + 2 b0.
u32 matrix_pair(u32 lane) {
  u32 row = (lane >> 4 << 2) | (lane >> 1 & 3);
  return row * 4 + (lane >> 2 & 2) + (lane & 1);
}

} // namespace

void run_threadgroup(Worker& worker, u64 group) {
  const Job& job = *worker.job;
  worker.group = group;
  worker.threads = 1;
  for (u32 axis = 0; axis < 3; axis++) {
    u32 full = job.group[axis], groups = (job.grid[axis] + full - 1) / full;
    worker.position[axis] = group % groups;
    worker.size[axis] = smaller(full, job.grid[axis] - worker.position[axis] * full);
    worker.threads *= worker.size[axis];
    group /= groups;
  }
  for (; worker.guarded_stacks < worker.threads; worker.guarded_stacks++) {
    u64 usable = worker.stack_base(worker.guarded_stacks) + kGuardBytes;
    mprotect(reinterpret_cast<void*>(usable), kStackBytes - kGuardBytes, PROT_READ | PROT_WRITE);
  }
  for (u32 thread = 0; thread < worker.threads; thread++) {
    worker.fibers[thread] = {
        .stack_pointer = fresh_stack(worker, thread),
        .operands = worker.slots[thread / kLanes][0].pairs + matrix_pair(thread % kLanes),
        .index = thread};
  }
  for (u32 thread = 0; thread < worker.threads; thread += kLanes) {
    worker.at_barrier[thread / kLanes] = kAllLanes >> (kLanes - Simdgroup(worker, thread).count);
  }
  memset(worker.threadgroup_memory, 0xff, job.threadgroup_bytes);
  begin_history(worker);
  worker.current = pass_barrier(worker);
  __sim_switch(&worker.host_stack_pointer, worker.current->stack_pointer, 0);
}

} // namespace __sim

using namespace __sim;

extern "C" {

u32 __sim_query(Query what, u32 axis) {
  const Worker& worker = this_worker();
  switch (what) {
    case Query::grid_size: return worker.job->grid[axis];
    case Query::full_group_size: return worker.job->group[axis];
    case Query::group_size: return worker.size[axis];
    case Query::group_position: return worker.position[axis];
    case Query::thread_index: return worker.current->index;
  }
}

u32 __sim_lane() {
  return this_worker().current->index % kLanes;
}

void __sim_reached_end() {
  this_worker().current->reached_end = true;
}

// The compiler brackets each call that can reach a collective with these two.
void __sim_enter(u32 position, u32 iteration, u32 line) {
  Worker& worker = this_worker();
  Fiber& self = *worker.current;
  if (self.depth < kMaxDepth) worker.paths[self.index][self.depth] = u64(position) << 32 | iteration;
  self.depth++;
  if (line) self.line = line;
}

void __sim_leave(u32 levels) {
  this_worker().current->depth -= levels;
}

u64 __sim_barrier(u32 flags) {
  return suspend(Wait::group_barrier, 0, flags);
}

u64 __sim_simd_barrier(u32 flags) {
  return suspend(Wait::simd_barrier, 0, flags);
}

u64 __sim_shuffle(u64 bits, u32 source_lane, bool) {
  return suspend(Wait::shuffle, bits, source_lane);
}

u64 __sim_ballot(bool vote) {
  return suspend(Wait::ballot, vote);
}

u64 __sim_combine(u32 bits, Combine how, Number type, Span span) {
  return suspend(Wait::combine, bits, u32(how) | u32(type) << 8 | u32(span) << 16);
}

u64 __sim_uniform(u64 value) {
  return suspend(Wait::uniform, value);
}

Pair* __sim_operands() {
  return this_worker().current->operands;
}

// Completes `count` products, in order, on this simdgroup's slots.
u64 __sim_multiply(const Product* products, u32 count) {
  return suspend(Wait::mma, u64(products), count);
}

Pair __sim_mma(Pair a, Pair b, Pair c) {
  static constexpr Product product{0, 1, 2, 2};
  Pair* operands = __sim_operands();
  operands[product.a * kLanes] = a;
  operands[product.b * kLanes] = b;
  operands[product.c * kLanes] = c;
  __sim_multiply(&product, 1);
  return operands[product.d * kLanes];
}

u64 __sim_gather(Scope scope, u64 argument) {
  return suspend(scope == Scope::group ? Wait::group_gather : Wait::simd_gather, argument);
}

void __sim_count_mma(u64 flops) {
  this_worker().report->mma_flops += flops;
}

} // extern "C"
