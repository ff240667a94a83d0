// matmul2d_descriptor. Metal takes the struct itself as a template argument, which this dialect
// of C++ cannot, so it converts to one integer.

namespace __sim {

// From the top: m and n in 16 bits each, k + 1 in 28, and the four flags.
enum class Descriptor : u64 {};

constexpr Descriptor pack(MatmulShape s) {
  u64 flags = s.transpose_left << 3 | s.transpose_right << 2 | s.relaxed << 1 | s.accumulate;
  return Descriptor(u64(u16(s.m)) << 48 | u64(u16(s.n)) << 32 | u32(s.k + 1) << 4 | flags);
}

constexpr MatmulShape unpack(Descriptor descriptor) {
  u64 word = u64(descriptor);
  return {short(word >> 48), short(word >> 32), (int(word) >> 4) - 1,
          bool(word & 8), bool(word & 4), bool(word & 2), bool(word & 1)};
}

} // namespace __sim

namespace mpp::tensor_ops {

template <typename T> constexpr constant T dynamic_length_v = T(-1);

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;

#define __SIM_DESCRIPTOR_IN(space)                                                              \
  constexpr matmul2d_descriptor(int rows, int columns, int depth = -1, bool left = false,       \
                                bool right = false, bool relaxed = false,                       \
                                mode how = mode::multiply) space                                \
      : m(rows), n(columns), k(depth), transpose_left(left), transpose_right(right),            \
        relaxed_precision(relaxed), matmul_mode(how) {}

  __SIM_DESCRIPTOR_IN(thread)
  __SIM_DESCRIPTOR_IN(constant)

#define __SIM_PACK_FROM(qualifiers)                                                   \
  constexpr operator __sim::Descriptor() qualifiers {                                 \
    return __sim::pack({m, n, k, transpose_left, transpose_right, relaxed_precision,  \
                        matmul_mode == mode::multiply_accumulate});                   \
  }

  __SIM_PACK_FROM(const thread&)
  __SIM_PACK_FROM(thread&&)
  __SIM_PACK_FROM(const constant&)
};

} // namespace mpp::tensor_ops
