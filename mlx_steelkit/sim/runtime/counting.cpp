// What a profiled kernel calls: it counts basic blocks, and marks the device memory that it touches.

#include <string.h>

#include "worker.h"

using namespace __sim;

extern "C" {

void __sim_count_block(u32 block) {
  const Worker& worker = this_worker();
  worker.job->entries[block * kMaxThreads + worker.current->index]++;
}

// An address outside every buffer is left for the access itself to fault on.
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

} // extern "C"
