// What tensor operations call in the runtime, which includes this file too. Structs cross by
// their address.

namespace __sim {

enum class Format : u32 { f32, f16, bf16, i32, i8, u8, i4, u4, i2, u2, e2m1, e4m3, e5m2, other };

constexpr int bits_of(Format format) {
  switch (format) {
    case Format::f32: case Format::i32: return 32;
    case Format::f16: case Format::bf16: return 16;
    case Format::i4: case Format::u4: case Format::e2m1: return 4;
    case Format::i2: case Format::u2: return 2;
    default: return 8;
  }
}

enum class Role : u8 { left, right, destination, per_row, per_column };

// All that decides which thread holds which element of a cooperative tensor. The extents are as
// stored. A reduction's results have the extents of what was reduced.
struct Sharing {
  u16 columns, rows;
  u8 simdgroups;
  Role role;
  bool transposed;
  bool strict_float;

  constexpr u64 word() const { return __builtin_bit_cast(u64, *this); }

  // Slots in each thread: enough for either layout.
  constexpr int capacity() const {
    int across = (columns + 15) / 16, down = (rows + 15) / 16;
    if (role == Role::per_row) return 2 * down;
    if (role == Role::per_column) return 4 * across;
    return (across * down + simdgroups - 1) / simdgroups * 8;
  }
};

// One thread's slots of a cooperative tensor or, where `sharing` is 0, a matrix in memory.
struct Operand {
  u64 address, sharing;
  Format format;
  int columns, rows, stride;
  u64 scales;  // the address of the first ue8m0 scale, or 0. Element i has scale i / 32.
};

// `k` is -1 where the operands' extents give it.
struct MatmulShape {
  int m, n, k;
  bool transpose_left, transpose_right, relaxed, accumulate;
};

struct Matmul {
  MatmulShape shape;
  u32 threads;
  Operand left, right, destination;
};

struct Reduction {
  Operand source, results;
  Combine how;
  u64 identity;  // its address
};

} // namespace __sim

extern "C" {

// What this thread holds in `slot`, as column + 65536 row, or -1. A reduction's result has only
// the first of the two.
int __sim_place(__sim::u64 sharing, __sim::u32 slot);

// Whether two cooperative tensors hold the same elements in the same slots.
bool __sim_same_places(__sim::u64 sharing, __sim::u64 other);

// Copies this thread's slots from or to memory. Takes two Operands.
void __sim_transfer(__sim::u64 slots, __sim::u64 memory, bool store);

// Checks a Matmul's arguments, and makes this thread's share of its memory accesses.
void __sim_check_matmul(__sim::u64 call);

// These take __sim_gather's table of each thread's Matmul or Reduction.
void __sim_matmul(__sim::u64 table);
void __sim_reduce(__sim::u64 table);

} // extern "C"
