// Cooperative tensors: the operations on a single one. tensor/places.h has their layouts.

#include <string.h>

#include "tensors.h"

namespace __sim {
namespace {

// An M5 multiplies strict float32 on its ordinary ALUs, in the older layout.
bool has_m5_layout(const Job& job, Sharing sharing) {
  return job.m5_layout && !sharing.strict_float;
}

// Of the lanes that hold a copy of a reduction's result, one stores it.
bool stores(Sharing sharing, u32 thread) {
  u32 copies = sharing.role == Role::per_row ? 0b01001 : sharing.role == Role::per_column ? 0b10110 : 0;
  return (thread & copies) == 0;
}

double combined(Combine how, double a, double b) {
  if (how == Combine::sum) return a + b;
  return a != a || (how == Combine::max ? a < b : b < a) ? b : a;
}

} // namespace

[[gnu::flatten]] Place place_of(const Job& job, Sharing sharing, u32 thread, u32 slot) {
  return has_m5_layout(job, sharing) ? place_in<16>(sharing, thread, slot)
                                     : place_in<8>(sharing, thread, slot);
}

} // namespace __sim

using namespace __sim;

extern "C" {

int __sim_place(u64 sharing, u32 slot) {
  const Worker& worker = this_worker();
  return place_of(*worker.job, __builtin_bit_cast(Sharing, sharing), worker.current->index, slot).word();
}

bool __sim_same_places(u64 sharing, u64 other) {
  const Job& job = *this_worker().job;
  return has_m5_layout(job, __builtin_bit_cast(Sharing, sharing)) ==
         has_m5_layout(job, __builtin_bit_cast(Sharing, other));
}

// Outside the tensor, a load gives zero and a store is dropped. A load repeats an axis of extent 1.
void __sim_transfer(u64 own, u64 other, bool store) {
  const Worker& worker = this_worker();
  const auto &slots = *reinterpret_cast<const Operand*>(own);
  const auto &memory = *reinterpret_cast<const Operand*>(other);
  Sharing sharing = sharing_of(slots);
  u32 thread = worker.current->index, size = bits_of(slots.format) / 8;
  if (worker.job->checked) require_addressable(memory, sharing.rows);

  for (int slot = 0; slot < sharing.capacity(); slot++) {
    Place at = place_of(*worker.job, sharing, thread, slot);
    if (at.column < 0 || (store && !stores(sharing, thread))) continue;
    if (!store) at = {memory.columns == 1 ? 0 : at.column, memory.rows == 1 ? 0 : at.row};
    auto* held = reinterpret_cast<u8*>(slots.address) + slot * size;
    if (at.column >= memory.columns || at.row >= memory.rows) {
      if (!store) memset(held, 0, size);
      continue;
    }
    u64 address = memory.address + (i64(at.row) * memory.stride + at.column) * size;
    if (worker.job->checked) address = access(address, size, store ? kWrites : kReads);
    if (worker.job->entries && store) __sim_check_store(address, size);
    auto* stored = reinterpret_cast<u8*>(address);
    memcpy(store ? stored : held, store ? held : stored, size);
  }
}

void __sim_reduce(u64 table) {
  const Job& job = *this_worker().job;
  const Reduction& first = call_of<Reduction>(table, 0);
  Format format = first.source.format;
  Sharing from = sharing_of(first.source), to = sharing_of(first.results);

  double totals[kMaxTile];
  for (double& total : totals) total = decode(format, first.identity, 0);
  for (u32 lane = 0; lane < kLanes; lane++) {
    for (int slot = 0; slot < from.capacity(); slot++) {
      Place at = place_of(job, from, lane, slot);
      if (at.column < 0) continue;
      double& total = totals[to.role == Role::per_row ? at.row : at.column];
      total = combined(first.how, total, decode(format, call_of<Reduction>(table, lane).source.address, slot));
    }
  }
  for (u32 lane = 0; lane < kLanes; lane++) {
    for (int slot = 0; slot < to.capacity(); slot++) {
      int index = place_of(job, to, lane, slot).column;
      if (index >= 0) encode(format, call_of<Reduction>(table, lane).results.address, slot, totals[index]);
    }
  }
}

} // extern "C"
