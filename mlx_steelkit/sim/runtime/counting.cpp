// What a profiled kernel calls: it counts basic blocks, and marks the device memory that it touches.

#include <string.h>

#include "worker.h"

using namespace __sim;

extern "C" {

void __sim_count_block(u32 block) {
  const Worker& worker = this_worker();
  worker.job->entries[block * kMaxThreads + worker.current->index]++;
}

// A read outside every buffer is not counted, and faults only if nothing is mapped there.
void __sim_touch(u64 address, u64 size, bool writes) {
  const Worker& worker = this_worker();
  for (u32 slot = 0; slot < worker.job->buffer_count; slot++) {
    const Buffer& buffer = worker.job->buffers[slot];
    const u64 offset = address - buffer.address - buffer.begin, span = buffer.end - buffer.begin;
    if (size > 0 && offset < span && size <= span - offset) {
      (writes ? worker.report->written : worker.report->read)[slot] += size;
      const u64 first = offset / kGranule, last = (offset + size - 1) / kGranule;
      memset(buffer.marks + first, 1, last - first + 1);
      return;
    }
  }
}

// The profiler runs on real addresses, so a stray store would land in the host's own memory.
void __sim_check_store(u64 address, u64 size) {
  Worker& worker = this_worker();
  if (size == 0 || address - u64(&worker) < kArenaBytes) return;  // a local variable
  for (u32 i = 0; i < worker.job->writable_count; i++) {
    const Region& region = worker.job->writable[i];
    const u64 offset = address - region.address;
    if (offset < region.size && size <= region.size - offset) return;
  }
  worker.report->fault.text = "a thread writes outside the outputs and the threadgroup variables";
  fail(worker, FaultKind::out_of_bounds);
}

} // extern "C"
