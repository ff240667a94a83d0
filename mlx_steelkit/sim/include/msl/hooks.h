// What compiled kernels call in the runtime. Both sides include this file, so no
// struct crosses the boundary: one side is C++ for OpenCL and the other plain C++.

#ifndef __SIM_HOOKS_H
#define __SIM_HOOKS_H

namespace __sim {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i64 = long;

// Not a u64, which the optimiser would split in two and join again at each MMA.
using Pair = float __attribute__((ext_vector_type(2)));

enum class Scope : u32 { simd, group };

// The quantities from which every thread attribute follows.
enum class Query : u32 { grid_size, full_group_size, group_size, group_position, thread_index };

// A combination of one value from each active lane.
enum class Combine : u32 { sum, product, min, max, bit_and, bit_or, bit_xor };
enum class Number : u32 { f32, f16, i32, u32 };
enum class Span : u32 {
  simd,
  inclusive_prefix,
  exclusive_prefix,
  quad,
  quad_inclusive_prefix,
  quad_exclusive_prefix,
};

} // namespace __sim

extern "C" {

__sim::u64 __sim_buffer(__sim::u32 index);
__sim::u32 __sim_query(__sim::Query what, __sim::u32 axis);
__sim::u32 __sim_lane();

// The address of a threadgroup variable. The sizes are for the compiler, which lays them out.
__sim::u64 __sim_threadgroup(
    __sim::u32 variable, __sim::u64 size, __sim::u64 alignment, __sim::u64 item_size);

// Marks a thread that ran off the end of the kernel, as opposed to returning early.
void __sim_reached_end();

// `flags` are mem_flags.
__sim::u64 __sim_barrier(__sim::u32 flags);
__sim::u64 __sim_simd_barrier(__sim::u32 flags);

// Operations over the active lanes. An inactive source lane gives all ones, a NaN.
// `indexed` tells the profiler that each lane may name any source.
__sim::u64 __sim_shuffle(__sim::u64 bits, __sim::u32 source_lane, bool indexed);
__sim::u64 __sim_ballot(bool vote);
__sim::u64 __sim_combine(__sim::u32 bits, __sim::Combine how, __sim::Number type, __sim::Span span);

// Faults unless the active lanes agree on `value`.
__sim::u64 __sim_uniform(__sim::u64 value);

// d = a b + c on 8x8 matrices. Each lane passes two floats of each, and gets two of d.
__sim::Pair __sim_mma(__sim::Pair a, __sim::Pair b, __sim::Pair c);

// A collective operation of any kind, which every thread in scope must reach. The first
// thread gets the address of a table of each thread's `argument`, and the others get 0.
// It runs before they resume, so it may work through pointers to their locals.
__sim::u64 __sim_gather(__sim::Scope scope, __sim::u64 argument);

void __sim_count_mma(__sim::u64 flops);

// Ends the launch with a KernelFault. `message` is the address of a string literal.
[[noreturn]] void __sim_fault(__sim::u64 message);

} // extern "C"

#endif
