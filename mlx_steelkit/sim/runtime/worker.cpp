// The host's side of a worker: its arena, its loop over threadgroups, and the signal
// handlers that turn a crash or an interruption into a fault.

#include <signal.h>
#include <sys/mman.h>

#include "worker.h"

namespace __sim {
namespace {

constexpr int kInterrupt = SIGURG;  // ignored by default, so a late one is harmless
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, kInterrupt};
constexpr u32 kMaxWorkers = 256;

struct sigaction previous_actions[NSIG];
Worker* workers[kMaxWorkers];

FaultKind classify(const Worker& worker, int signal, u64 address) {
  if (signal == kInterrupt) return FaultKind::interrupted;
  if (signal == SIGFPE) return FaultKind::division_by_zero;
  if (signal == SIGILL || signal == SIGTRAP) return FaultKind::trap;
  bool in_guard = address - worker.stack_base(worker.current->index) < kGuardBytes;
  return in_guard ? FaultKind::stack_overflow : FaultKind::wild_pointer;
}

void on_signal(int signal, siginfo_t* info, void*) {
  Worker* here = &this_worker();
  for (Worker* worker : workers) {
    if (worker != here || !worker) continue;
    if (!worker->running) return;
    worker->report->fault.offset = i64(info->si_addr);
    fail(*worker, classify(*worker, signal, u64(info->si_addr)));
  }
  // Another thread's crash: it recurs under the handler that was there before.
  if (signal != kInterrupt) sigaction(signal, &previous_actions[signal], nullptr);
}

// Abandoned frames would leave their red zones behind.
void discard_stacks(Worker& worker) {
  mmap(reinterpret_cast<void*>(worker.stack_base(0)), kMaxThreads * kStackBytes, PROT_NONE,
       MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
  worker.guarded_stacks = 0;
}

void run_threadgroups(Worker& worker) {
  Job& job = *worker.job;
  while (!__atomic_load_n(&job.stop, __ATOMIC_RELAXED)) {
    u64 turn = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED);
    if (turn >= job.group_count) return;
    worker.report->groups_begun++;
    run_threadgroup(worker, job.chosen ? job.chosen[turn] : turn);
  }
}

} // namespace

void fail(Worker& worker, FaultKind kind) {
  worker.running = false;
  Fault& fault = worker.report->fault;
  fault.kind = kind;
  fault.party.group = worker.group;
  fault.party.thread = worker.current->index;
  fault.party.line = worker.current->line;
  __atomic_store_n(&worker.job->stop, 1, __ATOMIC_RELAXED);
  siglongjmp(worker.exit, 1);
}

} // namespace __sim

using namespace __sim;

extern "C" {

// The worker numbered `index`, made on first use; null if there is no room for it.
Worker* __sim_worker(u32 index) {
  if (index >= kMaxWorkers) return nullptr;
  if (workers[index]) return workers[index];
  void* reserved = mmap(nullptr, 2 * kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  auto* worker = reinterpret_cast<Worker*>((u64(reserved) + kArenaBytes - 1) & -kArenaBytes);
  if (mprotect(worker, kStacksOffset, PROT_READ | PROT_WRITE) != 0) return nullptr;
  return workers[index] = worker;
}

// The handlers are in place only during a launch.
void __sim_catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  for (int signal : kSignals) sigaction(signal, &action, &previous_actions[signal]);
}

void __sim_release_signals() {
  for (int signal : kSignals) sigaction(signal, &previous_actions[signal], nullptr);
}

// Takes threadgroups from the job until none is left or one faults.
void __sim_work(Worker* worker, Job* job, Report* report) {
  worker->job = job;
  worker->report = report;
  worker->thread = pthread_self();
  worker->current = worker->fibers;
  report->fault.slot = report->fault.other.thread = kUnknown;
  if (job->checked) reset_history(*worker);

  stack_t stack = {}, previous_stack;
  stack.ss_sp = worker->signal_stack;
  stack.ss_size = sizeof(worker->signal_stack);
  sigaltstack(&stack, &previous_stack);
  if (sigsetjmp(worker->exit, 1) == 0) {
    worker->running = true;
    run_threadgroups(*worker);
    worker->running = false;
  } else {
    discard_stacks(*worker);
  }
  // macOS checks the size even of a disabled stack.
  if (previous_stack.ss_flags & SS_DISABLE) previous_stack.ss_size = stack.ss_size;
  sigaltstack(&previous_stack, nullptr);
}

void __sim_interrupt(Worker* worker) {
  if (worker->running) pthread_kill(worker->thread, kInterrupt);
}

void __sim_fault(u64 message) {
  Worker& worker = this_worker();
  worker.report->fault.text = reinterpret_cast<const char*>(message);
  fail(worker, FaultKind::library);
}

// LLVM calls this to round a float to bfloat, and expects the bits in a half's register.
_Float16 __truncsfbf2(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  u32 rounded = value != value ? bits | 1 << 22 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(_Float16, u16(rounded >> 16));
}

} // extern "C"
