// What the files that model Metal 4's tensors share.

#pragma once

#include "worker.h"

#include "tensor/hooks.h"
#include "tensor/places.h"

namespace __sim {

// cooperative.cpp: what `thread` holds in `slot`.
Place place_of(const Job& job, Sharing sharing, u32 thread, u32 slot);

// formats.cpp: element `index` from `base`. A double holds every format exactly.
double decode(Format format, u64 base, i64 index);
void encode(Format format, u64 base, i64 index, double value);

// formats.cpp: the ue8m0 scale of that element, from a plane at `base`.
double scale_of(u64 base, i64 index);

inline void require(bool condition, const char* message) {
  if (!condition) __sim_fault(u64(message));
}

// matmul.cpp: faults where Apple's implementation is reported to go wrong in a matrix's first rows.
void require_addressable(const Operand& matrix, int rows);

inline Sharing sharing_of(const Operand& operand) {
  return __builtin_bit_cast(Sharing, operand.sharing);
}

// Entry `thread` of __sim_gather's table.
template <typename Call>
const Call& call_of(u64 table, u32 thread) {
  return *reinterpret_cast<const Call* const*>(table)[thread];
}

} // namespace __sim
