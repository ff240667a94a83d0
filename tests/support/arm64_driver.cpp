// Runs one launch under qemu-user, where there is no Python. See test_hosts.py.
//
// In:  a Job, then each buffer's bytes.  Out: a Report, each buffer's bytes and shadow, and the
// fault's text. The environment names the kernel's library and the time limit.

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../../mlx_steelkit/sim/runtime/job.h"

using namespace __sim;

extern "C" {
void* __sim_worker(u32 index);
void __sim_catch_signals();
void __sim_work(void* worker, Job* job, Report* report);
void __sim_interrupt(void* worker);
}

static void receive(void* bytes, u64 size) {
  if (fread(bytes, 1, size, stdin) != size) exit(1);
}

static u64 shadow_bytes(const Buffer& buffer) {
  u64 elements = buffer.end / buffer.item_size;
  return 8 * elements + elements / kCellsPerPage + 1;
}

static void* watch(void* worker) {
  usleep(atoi(getenv("MICROSECONDS")));
  __sim_interrupt(worker);
  return nullptr;
}

extern "C" void _start() {
  static Job job;
  static Report report;
  receive(&job, sizeof(job));
  for (u32 i = 0; i < job.buffer_count; i++) {
    Buffer& buffer = job.buffers[i];
    void* bytes = malloc(buffer.end - buffer.begin);
    receive(bytes, buffer.end - buffer.begin);
    buffer.address = u64(bytes) - buffer.begin;
    if (!buffer.cells) continue;
    buffer.cells = static_cast<u64*>(calloc(shadow_bytes(buffer), 1));
    buffer.readers = static_cast<u64*>(calloc(shadow_bytes(buffer), 2));
    buffer.touched = reinterpret_cast<u8*>(buffer.cells + buffer.end / buffer.item_size);
  }

  void* kernel = dlopen(getenv("KERNEL"), RTLD_NOW);
  if (!kernel) fputs(dlerror(), stderr), exit(1);
  job.entry = reinterpret_cast<void (*)()>(dlsym(kernel, "__sim_entry"));

  void* worker = __sim_worker(0);
  pthread_t watchdog;
  pthread_create(&watchdog, nullptr, watch, worker);
  __sim_catch_signals();
  __sim_work(worker, &job, &report);

  fwrite(&report, sizeof(report), 1, stdout);
  for (u32 i = 0; i < job.buffer_count; i++) {
    const Buffer& buffer = job.buffers[i];
    auto* bytes = reinterpret_cast<void*>(buffer.address + buffer.begin);
    fwrite(bytes, buffer.end - buffer.begin, 1, stdout);
    if (buffer.cells) fwrite(buffer.cells, shadow_bytes(buffer), 1, stdout);
  }
  if (report.fault.text) fputs(report.fault.text, stdout);
  exit(0);
}
