// The simulator's hooks, for an NVIDIA GPU. It takes whole threadgroups and full simdgroups for
// granted, and has no tensor operations.
//
// SIZE_X, SIZE_Y and SIZE_Z are the threadgroup's, which runs as a 1-d block.
// With USES_MMA the lanes are renumbered, so that Apple's 8x8 fragment is the upper half of
// NVIDIA's 16x8 accumulator.

#include "msl/hooks.h"

using namespace __sim;

namespace {

// Bits 1 to 3 of a thread's number rotate.
u32 to_metal(u32 n) { return USES_MMA ? (n & ~14u) | (n >> 1 & 6) | (n << 2 & 8) : n; }
u32 to_cuda(u32 n) { return USES_MMA ? (n & ~14u) | (n << 1 & 12) | (n >> 2 & 2) : n; }

u32 thread_number() { return __nvvm_read_ptx_sreg_tid_x(); }
u32 pick(u32 axis, u32 x, u32 y, u32 z) { return axis == 0 ? x : axis == 1 ? y : z; }
u32 bits(float x) { return __builtin_bit_cast(u32, x); }
float real(u32 word) { return __builtin_bit_cast(float, word); }

u32 joined(u32 a, u32 b, Combine how, Number type) {
  if (type == Number::f32 || type == Number::f16) {
    const float x = real(a), y = real(b);
    if (how == Combine::sum || how == Combine::product) return bits(how == Combine::sum ? x + y : x * y);
    return bits(how == Combine::max ? __builtin_fmaxf(x, y) : __builtin_fminf(x, y));
  }
  const bool below = type == Number::i32 ? int(a) < int(b) : a < b;
  switch (how) {
    case Combine::sum: return a + b;
    case Combine::product: return a * b;
    case Combine::min: return below ? a : b;
    case Combine::max: return below ? b : a;
    case Combine::bit_and: return a & b;
    case Combine::bit_or: return a | b;
    default: return a ^ b;
  }
}

// Unlike the built-in, equal ones merge: MMAs that share a B transpose it once.
float fetched(float x, u32 lane) {
  asm("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(lane));
  return x;
}

// What TF32 drops of x.
float residue(float x) { return x - real(bits(x) & 0xffffe000); }

Pair tf32_mma(Pair a, Pair b, Pair c) {
  float left = c[0], right = c[1];
  asm("{ .reg .f32 zero, low0, low1; mov.f32 zero, 0f00000000;\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, low0, low1}, {%2, %6, %3, %6}, {%4, %5}, {%0, %1, zero, zero}; }"
      : "+f"(left), "+f"(right)
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(b[0])), "r"(bits(b[1])), "r"(0));
  return {left, right};
}

} // namespace

extern "C" {

u32 __sim_lane() { return to_metal(thread_number() % 32); }

u32 __sim_query(Query what, u32 axis) {
  const u32 size = pick(axis, SIZE_X, SIZE_Y, SIZE_Z);
  if (what == Query::thread_index) return to_metal(thread_number());
  if (what == Query::group_position) {
    return pick(
        axis, __nvvm_read_ptx_sreg_ctaid_x(), __nvvm_read_ptx_sreg_ctaid_y(),
        __nvvm_read_ptx_sreg_ctaid_z());
  }
  const u32 groups = pick(
      axis, __nvvm_read_ptx_sreg_nctaid_x(), __nvvm_read_ptx_sreg_nctaid_y(),
      __nvvm_read_ptx_sreg_nctaid_z());
  return what == Query::grid_size ? size * groups : size;
}

void __sim_enter(u32, u32, u32) {}
void __sim_leave(u32) {}

u64 __sim_barrier(u32) { return __syncthreads(), 0; }
u64 __sim_simd_barrier(u32) { return __nvvm_bar_warp_sync(~0u), 0; }

u64 __sim_shuffle(u64 word, u32 source, bool) {
  const u32 flipped = source ^ __sim_lane();
  if (__builtin_constant_p(flipped)) {
    return u32(__nvvm_shfl_sync_bfly_i32(~0u, word, to_cuda(flipped), 31));
  }
  return u32(__nvvm_shfl_sync_idx_i32(~0u, word, to_cuda(source), 31));
}

u64 __sim_ballot(bool vote) {
  const bool moved = USES_MMA ? __sim_shuffle(vote, thread_number() % 32, true) : vote;
  return __nvvm_vote_ballot_sync(~0u, moved);
}

u64 __sim_combine(u32 word, Combine how, Number type, Span span) {
  const u32 width = span >= Span::quad ? 4 : 32, lane = __sim_lane();
  const bool reduces = span == Span::simd || span == Span::quad;
  for (u32 distance = 1; distance < width; distance *= 2) {
    const u32 other = __sim_shuffle(word, (reduces ? lane ^ distance : lane - distance) % 32, false);
    word = reduces || lane % width >= distance ? joined(word, other, how, type) : word;
  }
  if (span != Span::exclusive_prefix && span != Span::quad_exclusive_prefix) return word;
  const u32 before = __sim_shuffle(word, (lane - 1) % 32, false);
  const u32 one = type == Number::f32 || type == Number::f16 ? bits(1) : 1;
  return lane % width ? before : how == Combine::product ? one : 0;
}

// Three TF32 products keep about 21 bits of each operand, and cost about what an MMA does on the
// plain ALUs of an M1 to M4. B arrives by rows, and NVIDIA's instruction wants it by columns.
Pair __sim_mma(Pair a, Pair b, Pair c) {
  const u32 lane = thread_number() % 32, source = lane % 4 * 8 + lane / 8;
  const bool odd = lane & 4;
  const float first = fetched(odd ? b[1] : b[0], source + 4 * odd);
  const float second = fetched(odd ? b[0] : b[1], source + 4 * !odd);
  b = odd ? Pair{second, first} : Pair{first, second};
  c = tf32_mma(Pair{residue(a[0]), residue(a[1])}, b, c);
  c = tf32_mma(a, Pair{residue(b[0]), residue(b[1])}, c);
  return tf32_mma(a, b, c);
}

// One instruction each on both kinds of GPU. LLVM has no other way to lower them here.
float lowered_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
float lowered_log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
float lowered_exp(float x) { return lowered_exp2(x * 1.44269504f); }
float lowered_log(float x) { return lowered_log2(x) * 0.69314718f; }
float lowered_tanh(float x) { return 1 - 2 / (1 + lowered_exp(2 * x)); }

} // extern "C"
