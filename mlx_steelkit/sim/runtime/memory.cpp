// Checks and counts each memory access of a checked kernel.
//
// Such a kernel never sees a buffer's address. Its pointers are tagged,
//
//     [ slot + 1 : 8 ][ 2^55 + phase + offset : 56 ]
//
// so an access names the buffer it was derived from however far it strays, and is aligned
// as on a Mac. __sim_access turns the pointer into an address. Tag 0 is ordinary memory.

#include <string.h>

#include "worker.h"

namespace __sim {
namespace {

constexpr u64 kTagShift = 56, kBias = 1ul << 55;

// Words on both sides of a local array hold this, xor their own address.
constexpr u64 kRedZone = 0xfff7'5afe'7ff7'ed2eul;

u64 tagged(u32 slot, u64 phase) {
  return (u64(slot + 1) << kTagShift) + kBias + phase;
}

struct Request {
  u32 slot;
  i64 offset;
  u64 size;
  u32 mode, alignment;
};

[[noreturn, gnu::noinline]] void refuse(Worker& worker, FaultKind kind, Request request) {
  Fault& fault = worker.report->fault;
  fault.slot = request.slot;
  fault.offset = request.offset;
  fault.size = request.size;
  fault.alignment = request.alignment;
  fault.party.writes = request.mode & kWrites;
  fail(worker, kind);
}

// Whether what `thread` did at `time` happens before what `self` does now.
bool ordered(const Clock& clock, u32 time, u32 thread, u32 self) {
  if (time < clock.group_fence || thread == self) return true;
  return thread / kLanes == self / kLanes && time < clock.simd_fence[self / kLanes];
}

// A variable's history is as coarse as its accesses allow, and splits when one is finer.
u32 granule_for(Worker& worker, u32 variable, const Request& request) {
  u8& granule = worker.granule[variable];
  u32 needed = 1u << __builtin_ctzl(request.offset | request.size | granule);
  if (needed < granule) {
    auto [offset, size] = worker.job->variables[variable];
    History* history = worker.history + offset;
    for (u32 byte = 0; byte < size; byte += needed) history[byte] = history[byte & -u32(granule)];
    granule = needed;
  }
  return granule;
}

void check_threadgroup(Worker& worker, u32 variable, Request request) {
  const Clock& clock = worker.threadgroup_clock;
  u32 self = worker.current->index, granule = granule_for(worker, variable, request);
  Access now{clock.now, worker.current->line, u16(self), bool(request.mode & kAtomic)};
  History* history = worker.history + worker.job->variables[variable].offset;

  for (i64 end = request.offset + request.size; request.offset < end; request.offset += granule) {
    History& past = history[request.offset];
    auto require_after = [&](const Access& other, bool writes) {
      if (ordered(clock, other.time, other.thread, self) || (other.atomic && now.atomic)) return;
      worker.report->fault.other = {worker.group, other.thread, other.line, writes};
      refuse(worker, FaultKind::race, request);
    };
    require_after(past.write, true);
    if (request.mode & kReads && past.write.time < worker.group_began) {
      refuse(worker, FaultKind::uninitialised, request);
    }
    if (request.mode & kWrites) {
      require_after(past.read, false);
      require_after(past.earlier_read, false);
      past.write = now;
      continue;
    }
    // A reader in another simdgroup is the hardest to order, so it is never displaced.
    const Access& kept = past.earlier_read;
    bool keep = kept.time >= clock.group_fence && kept.thread / kLanes != self / kLanes;
    if (!keep && !ordered(clock, past.read.time, past.read.thread, self)) {
      past.earlier_read = past.read;
    }
    past.read = now;
  }
}

// An access to an output element. Threadgroups share cells, so each is one atomic word.
struct Cell {
  u64 bytes : 8, atomic : 1, thread : 10, time : 19, group : 26;
};
constexpr u32 kLastTime = (1 << 19) - 1, kGroupMask = (1 << 26) - 1;

Cell load(const u64* word) {
  return __builtin_bit_cast(Cell, __atomic_load_n(word, __ATOMIC_RELAXED));
}

void store(u64* word, Cell cell) {
  __atomic_store_n(word, __builtin_bit_cast(u64, cell), __ATOMIC_RELAXED);
}

bool conflicts(const Clock& clock, Cell past, Cell now) {
  if (!(past.bytes & now.bytes) || (past.atomic && now.atomic)) return false;
  return past.group != now.group || !ordered(clock, past.time, past.thread, now.thread);
}

// As in History: the latest reader, and one that the latest is not ordered after.
void remember_reader(const Clock& clock, u64* readers, Cell now) {
  if (Cell latest = load(readers); conflicts(clock, latest, now)) store(readers + 1, latest);
  store(readers, now);
}

void check_output(Worker& worker, Buffer& buffer, Request request) {
  const Clock& clock = worker.device_clock;
  u32 self = worker.current->index, shift = __builtin_ctz(buffer.item_size);
  Cell now{0, bool(request.mode & kAtomic), self, clock.now < kLastTime ? clock.now : kLastTime,
           worker.group & kGroupMask};

  for (i64 end = request.offset + request.size; request.offset < end;) {
    i64 element = request.offset >> shift, start = element << shift;
    i64 stop = start + buffer.item_size < end ? start + buffer.item_size : end;
    now.bytes = (1u << (stop - start)) - (1u << (request.offset - start));

    auto require_after = [&](Cell past, bool writes) {
      if (!conflicts(clock, past, now)) return;
      worker.report->fault.other = {past.group, u32(past.thread), 0, writes};
      refuse(worker, FaultKind::race, request);
    };
    u64* word = buffer.cells + element;
    u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    for (bool settled = false; !settled;) {
      auto past = __builtin_bit_cast(Cell, seen);
      require_after(past, true);
      if (request.mode & kReads && !buffer.initialised && now.bytes & ~past.bytes) {
        refuse(worker, FaultKind::uninitialised, request);
      }
      if (!(request.mode & kWrites)) break;
      Cell merged = now;
      merged.bytes |= past.bytes;
      buffer.touched[element / kCellsPerPage] = true;
      settled = __atomic_compare_exchange_n(
          word, &seen, __builtin_bit_cast(u64, merged), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }

    u64* readers = buffer.readers + 2 * element;
    if (!(request.mode & kWrites)) {
      buffer.read_back = true;
      remember_reader(clock, readers, now);
    } else if (buffer.read_back) {
      require_after(load(readers), false);
      require_after(load(readers + 1), false);
    }
    request.offset = stop;
  }
}

void require_within(Worker& worker, const Request& request, u64 phase, i64 begin, i64 end) {
  if (request.offset < begin || request.offset > end - i64(request.size)) {
    refuse(worker, FaultKind::out_of_bounds, request);
  }
  if ((phase + request.offset) & (request.alignment - 1)) {
    refuse(worker, FaultKind::misaligned, request);
  }
}

[[gnu::noinline]]
u64 access_tagged(Worker& worker, u64 pointer, u64 size, u32 mode, u32 alignment) {
  Job& job = *worker.job;
  Report& report = *worker.report;
  u32 slot = (pointer >> kTagShift) - 1, variable = slot - kMaxBuffers;
  u64 read = mode & kReads ? size : 0, written = mode & kWrites ? size : 0;

  if (slot < job.buffer_count) {
    Buffer& buffer = job.buffers[slot];
    Request request{slot, i64(pointer - tagged(slot, buffer.phase)), size, mode, alignment};
    require_within(worker, request, buffer.phase, buffer.begin, buffer.end);
    if (buffer.cells) check_output(worker, buffer, request);
    else if (written) refuse(worker, FaultKind::read_only, request);
    report.read[slot] += read;
    report.written[slot] += written;
    return buffer.address + request.offset;
  }
  if (variable < job.variable_count) {
    auto [start, bytes] = job.variables[variable];
    Request request{slot, i64(pointer - tagged(slot, start)), size, mode, alignment};
    require_within(worker, request, start, 0, bytes);
    check_threadgroup(worker, variable, request);
    report.threadgroup_read += read;
    report.threadgroup_written += written;
    return u64(worker.threadgroup_memory + start + request.offset);
  }
  refuse(worker, FaultKind::wild_pointer, {kUnknown, i64(pointer), size, mode, alignment});
}

bool in_red_zone(u64 address) {
  u64 word = address & ~7ul;
  return (*reinterpret_cast<const u64*>(word) ^ word) == kRedZone;
}

// What UndefinedBehaviorSanitizer passes to its handlers.
struct SanitizerSite {
  const char* file;
  u32 line, column;
  const struct { u16 kind, info; char name[1]; } *type, *index_type;
};

} // namespace

u64 untagged(const Worker& worker, u64 pointer) {
  u32 slot = (pointer >> kTagShift) - 1;
  if (slot < worker.job->buffer_count) {
    const Buffer& buffer = worker.job->buffers[slot];
    return buffer.address + (pointer - tagged(slot, buffer.phase));
  }
  return pointer >> kTagShift ? u64(worker.threadgroup_memory) + (pointer - tagged(slot, 0)) : pointer;
}

void reset_history(Worker& worker) {
  worker.threadgroup_clock = {};
  memset(worker.granule, 16, sizeof(worker.granule));
  memset(worker.history, 0, worker.job->threadgroup_bytes * sizeof(History));
}

void begin_history(Worker& worker) {
  worker.device_clock = {};
  fence(worker, Scope::group, kOrdersThreadgroup);
  worker.group_began = worker.threadgroup_clock.now;
}

void fence(Worker& worker, Scope scope, u32 flags) {
  auto advance = [&](Clock& clock) {
    if (scope == Scope::group) clock.group_fence = ++clock.now;
    else clock.simd_fence[worker.current->index / kLanes] = ++clock.now;
  };
  if (flags & kOrdersDevice) advance(worker.device_clock);
  if (flags & kOrdersThreadgroup) advance(worker.threadgroup_clock);
}

} // namespace __sim

using namespace __sim;

extern "C" {

u64 __sim_buffer(u32 index) {
  const Job& job = *this_worker().job;
  return job.checked ? tagged(index, job.buffers[index].phase) : job.buffers[index].address;
}

u64 __sim_threadgroup(u32 variable, u64, u64, u64) {
  Worker& worker = this_worker();
  u32 start = worker.job->variables[variable].offset;
  if (worker.job->checked) return tagged(kMaxBuffers + variable, start);
  return u64(worker.threadgroup_memory + start);
}

u64 __sim_access(u64 pointer, u64 size, u32 mode, u32 alignment, u32 line) {
  Worker& worker = this_worker();
  Fiber& self = *worker.current;
  if (line) self.line = line;
  if (pointer >> kTagShift) return access_tagged(worker, pointer, size, mode, alignment);

  Request request{kUnknown, i64(pointer), size, mode, alignment};
  if (pointer - worker.stack_base(self.index) <= kStackBytes - size) {
    if (in_red_zone(pointer) || in_red_zone(pointer + size - 1)) {
      refuse(worker, FaultKind::local_overrun, request);
    }
    return pointer;
  }
  // What remains to be read is the kernel's own constants; an unmapped address traps.
  bool in_arena = pointer - u64(&worker) < kArenaBytes;
  if (in_arena ? !worker.gathering : mode & kWrites) {
    refuse(worker, FaultKind::wild_pointer, request);
  }
  return pointer;
}

void __sim_mark_red_zone(u64* zone, u64 words, bool live) {
  for (u64 i = 0; i < words; i++) zone[i] = live ? kRedZone ^ u64(zone + i) : 0;
}

u32* __sim_line() {
  return &this_worker().current->line;
}

void __ubsan_handle_out_of_bounds(const SanitizerSite* site, u64 index) {
  Worker& worker = this_worker();
  bool is_signed = site->index_type->info & 1;
  u32 unused_bits = 64 - (1 << (site->index_type->info >> 1));
  worker.report->fault.offset = is_signed ? i64(index << unused_bits) >> unused_bits : index;
  worker.report->fault.text = site->type->name;
  worker.report->fault.column = site->column;
  fail(worker, FaultKind::array_index);
}

void __ubsan_handle_divrem_overflow() {
  fail(this_worker(), FaultKind::division_by_zero);
}

// Writes up to `capacity` boundaries between written and unwritten runs of elements,
// the first being the start of an unwritten run. Returns how many there are.
u64 __sim_unwritten(const Buffer* buffer, u64* boundaries, u64 capacity) {
  u64 elements = buffer->end / buffer->item_size, count = 0;
  u32 whole = (1u << buffer->item_size) - 1;
  auto boundary = [&](u64 element) {
    if (count < capacity) boundaries[count] = element;
    count++;
  };
  for (u64 element = 0; element < elements;) {
    bool touched = buffer->touched[element / kCellsPerPage];
    bool unwritten = !touched || __builtin_bit_cast(Cell, buffer->cells[element]).bytes != whole;
    if (unwritten != count % 2) boundary(element);
    element += touched ? 1 : kCellsPerPage;
  }
  if (count % 2) boundary(elements);
  return count;
}

} // extern "C"

u64 __sim::access(u64 pointer, u32 size, u32 mode) {
  return __sim_access(pointer, size, mode, size, 0);
}
