// A launch as Python describes it, and what comes back. Mirrored in ../abi.py.

#pragma once

#include "msl/hooks.h"

namespace __sim {

constexpr u32 kLanes = 32;
constexpr u32 kMaxThreads = 1024;
constexpr u32 kMaxBuffers = 31;
constexpr u32 kMaxVariables = 224;
constexpr u32 kCellsPerPage = 512;
constexpr u32 kGranule = 16;  // bytes

struct Buffer {
  u64 address;     // of the first element
  i64 begin, end;  // the bytes that the array spans, relative to `address`
  u64* cells;      // outputs only: who wrote each element
  u8* touched;     // outputs only: which pages of cells are in use
  u32 item_size;
  u32 initialised;
  u64 phase;  // the low bits that `address` would have on a Mac
  u64* readers;  // outputs only: two cells for each element
  u32 read_back;  // whether any of those is in use
  u8* marks;  // profiled only: which granules were touched
};

struct Variable {
  u32 offset, size;
};

struct Region {
  u64 address, size;
};

struct Job {
  void (*entry)();
  u32 grid[3], group[3];  // in threads
  u32 checked;
  u32 m5_layout;  // of cooperative tensors
  u32 buffer_count, variable_count, threadgroup_bytes;
  const u64* chosen;  // linear indices of the threadgroups to run, or null for all
  u64 group_count;
  u64 next;  // the first threadgroup that no worker has taken
  u32 stop;
  u32* entries;  // profiled only: into each basic block, by thread
  const Region* writable;  // profiled only: the outputs and the threadgroup variables
  u32 writable_count;
  Buffer buffers[kMaxBuffers];
  Variable variables[kMaxVariables];
};

enum class FaultKind : u32 {
  none,
  out_of_bounds,
  array_index,
  local_overrun,
  misaligned,
  read_only,
  race,
  uninitialised,
  divergent_barrier,
  divergent_collective,
  not_uniform,
  division_by_zero,
  wild_pointer,
  stack_overflow,
  trap,
  library,
  interrupted,
};

constexpr u32 kUnknown = ~0u;

// One side of a fault: the thread that found it, or the thread it conflicts with.
struct Party {
  u64 group;
  u32 thread, line, writes;
};

struct Fault {
  FaultKind kind;
  u32 slot;    // buffer index, or kMaxBuffers + threadgroup variable
  i64 offset;  // in bytes, or an index for array_index
  u64 size;
  u32 alignment, column;
  const char* text;
  Party party, other;
};

struct Report {
  u64 read[kMaxBuffers], written[kMaxBuffers];
  u64 threadgroup_read, threadgroup_written, mma_flops, barriers;
  u64 tensor_read;  // profiled only: bytes of operands that tensor operations took from memory
  u64 groups_begun;
  Fault fault;
};

} // namespace __sim
