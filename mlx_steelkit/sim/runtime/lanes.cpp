// The arithmetic of simdgroup operations, once their lanes have met.

#include "worker.h"

namespace __sim {
namespace {

template <typename T>
T apply(Combine how, T a, T b) {
  switch (how) {
    case Combine::sum: return a + b;
    case Combine::product: return a * b;
    case Combine::min: return b < a || a != a ? b : a;
    case Combine::max: return a < b || a != a ? b : a;
    case Combine::bit_and: return T(u32(a) & u32(b));
    case Combine::bit_or: return T(u32(a) | u32(b));
    case Combine::bit_xor: return T(u32(a) ^ u32(b));
  }
}

// Halves travel as floats, and round at each step.
u32 apply(Combine how, Number type, u32 a, u32 b) {
  if (type == Number::u32) return apply(how, a, b);
  if (type == Number::i32) return apply(how, int(a), int(b));
  float value = apply(how, __builtin_bit_cast(float, a), __builtin_bit_cast(float, b));
  return __builtin_bit_cast(u32, type == Number::f16 ? float(_Float16(value)) : value);
}

// A butterfly over lane distances 1, 2, 4, ..., which skips inactive lanes.
void reduce(Fiber* lanes, u32 active, Combine how, Number type, u32 width) {
  u32 values[kLanes], present = active;
  for (u32 lane = 0; lane < kLanes; lane++) values[lane] = lanes[lane].operand;
  for (u32 step = 1; step < width; step *= 2) {
    for (u32 low = 0; low < kLanes; low += 2 * step) {
      if (!(present >> (low + step) & 1)) continue;
      u32 high = values[low + step];
      values[low] = present >> low & 1 ? apply(how, type, values[low], high) : high;
      present |= 1u << low;
    }
  }
  for (u32 lane = 0; lane < kLanes; lane++) {
    if (active >> lane & 1) lanes[lane].result = values[lane & ~(width - 1)];
  }
}

void scan(Fiber* lanes, u32 active, Combine how, Number type, u32 width, bool inclusive) {
  bool floating = type == Number::f32 || type == Number::f16;
  u32 identity = how == Combine::sum ? 0 : floating ? __builtin_bit_cast(u32, 1.0f) : 1;
  for (u32 lane = 0, total = identity; lane < kLanes; lane++) {
    if (lane % width == 0) total = identity;
    if (!(active >> lane & 1)) continue;
    u32 before = total;
    total = apply(how, type, total, lanes[lane].operand);
    lanes[lane].result = inclusive ? total : before;
  }
}

void combine(Fiber* lanes, u32 active, u32 packed) {
  auto how = Combine(packed & 0xff);
  auto type = Number(packed >> 8 & 0xff);
  auto span = Span(packed >> 16);
  u32 width = span >= Span::quad ? 4 : kLanes;
  if (span == Span::simd || span == Span::quad) return reduce(lanes, active, how, type, width);
  bool inclusive = span == Span::inclusive_prefix || span == Span::quad_inclusive_prefix;
  scan(lanes, active, how, type, width, inclusive);
}

// Each element is a chain of fused multiply-adds in k order, starting from c.
void multiply(Slot* slots, Product product) {
  using Row = float __attribute__((ext_vector_type(8)));
  auto* a = reinterpret_cast<const float*>(slots + product.a);
  auto* b = reinterpret_cast<const Row*>(slots + product.b);
  auto* c = reinterpret_cast<const Row*>(slots + product.c);
  auto* d = reinterpret_cast<Row*>(slots + product.d);
  Row sums[8];
  for (u32 i = 0; i < 8; i++) sums[i] = c[i];
  // Unrolled only in part, so that the eight chains stay interleaved and in registers.
#pragma unroll 4
  for (u32 k = 0; k < 8; k++) {
    for (u32 i = 0; i < 8; i++) {
      sums[i] = __builtin_elementwise_fma(Row(a[i * 8 + k]), b[k], sums[i]);
    }
  }
  for (u32 i = 0; i < 8; i++) d[i] = sums[i];
}

} // namespace

void multiply_matrices(Worker& worker, Fiber* lanes) {
  u32 count = lanes->detail;
  auto* products = reinterpret_cast<const Product*>(lanes->operand);
  Slot* slots = worker.slots[lanes->index / kLanes];
  for (u32 i = 0; i < count; i++) multiply(slots, products[i]);
  worker.report->mma_flops += count * 2 * 8 * 8 * 8;
}

void exchange(Worker& worker, Fiber* lanes, u32 active) {
  const Fiber& first = lanes[__builtin_ctz(active)];
  if (first.wait == Wait::combine) return combine(lanes, active, first.detail);

  u64 votes = 0;
  for (u32 rest = active; rest; rest &= rest - 1) {
    votes |= u64(lanes[__builtin_ctz(rest)].operand != 0) << __builtin_ctz(rest);
  }
  for (u32 rest = active; rest; rest &= rest - 1) {
    Fiber& lane = lanes[__builtin_ctz(rest)];
    if (first.wait == Wait::ballot) {
      lane.result = votes;
    } else if (first.wait == Wait::shuffle) {
      bool readable = lane.detail < kLanes && active >> lane.detail & 1;
      lane.result = readable ? lanes[lane.detail].operand : ~0ul;
    } else if (lane.operand != first.operand) {
      worker.report->fault.other = {worker.group, first.index, first.line, 0};
      worker.current = &lane;
      fail(worker, FaultKind::not_uniform);
    }
  }
}

} // namespace __sim
