// <metal_integer>. Vector forms of abs, min, max and clamp come from math.h, which follows.

namespace metal {

template <typename T>
constexpr T __saturated(__int128 value) {
  using limits = numeric_limits<T>;
  return value < limits::min() ? limits::min() : value > limits::max() ? limits::max() : T(value);
}

constexpr ulong __low_bits(uint count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

// T, its unsigned twin U, and their width.
#define __SIM_INTEGER_FUNCTIONS(T, U, width)                                                     \
  constexpr T abs(T x) { return x < 0 ? T(-x) : x; }                                             \
  constexpr T min(T x, T y) { return y < x ? y : x; }                                            \
  constexpr T max(T x, T y) { return x < y ? y : x; }                                            \
  constexpr T min3(T x, T y, T z) { return min(min(x, y), z); }                                  \
  constexpr T max3(T x, T y, T z) { return max(max(x, y), z); }                                  \
  constexpr T median3(T x, T y, T z) { return max(min(x, y), min(max(x, y), z)); }               \
  constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }                       \
  constexpr U absdiff(T x, T y) { return U(max(x, y)) - U(min(x, y)); }                          \
  constexpr T addsat(T x, T y) { return __saturated<T>(__int128(x) + y); }                       \
  constexpr T subsat(T x, T y) { return __saturated<T>(__int128(x) - y); }                       \
  constexpr T hadd(T x, T y) { return T((__int128(x) + y) >> 1); }                               \
  constexpr T rhadd(T x, T y) { return T((__int128(x) + y + 1) >> 1); }                          \
  constexpr T mulhi(T x, T y) { return T(__int128(x) * y >> width); }                            \
  constexpr T madhi(T x, T y, T z) { return mulhi(x, y) + z; }                                   \
  constexpr T popcount(T x) { return __builtin_popcountg(U(x)); }                                \
  constexpr T clz(T x) { return __builtin_clzg(U(x), width); }                                   \
  constexpr T ctz(T x) { return __builtin_ctzg(U(x), width); }                                   \
  constexpr T reverse_bits(T x) { return __builtin_bitreverse##width(x); }                       \
  constexpr T rotate(T x, T count) { return __builtin_rotateleft##width(x, count); }             \
  constexpr T extract_bits(T x, uint offset, uint count) {                                       \
    return count == 0 ? T(0) : T(T(U(x) << (width - offset - count)) >> (width - count));        \
  }                                                                                              \
  constexpr T insert_bits(T base, T bits, uint offset, uint count) {                             \
    return T((base & ~(__low_bits(count) << offset)) | (bits & __low_bits(count)) << offset);    \
  }

__SIM_INTEGER_FUNCTIONS(char, uchar, 8)
__SIM_INTEGER_FUNCTIONS(int8_t, uchar, 8)
__SIM_INTEGER_FUNCTIONS(uchar, uchar, 8)
__SIM_INTEGER_FUNCTIONS(short, ushort, 16)
__SIM_INTEGER_FUNCTIONS(ushort, ushort, 16)
__SIM_INTEGER_FUNCTIONS(int, uint, 32)
__SIM_INTEGER_FUNCTIONS(uint, uint, 32)
__SIM_INTEGER_FUNCTIONS(long, ulong, 64)
__SIM_INTEGER_FUNCTIONS(ulong, ulong, 64)

constexpr int mul24(int x, int y) { return x * y; }
constexpr uint mul24(uint x, uint y) { return x * y; }
constexpr int mad24(int x, int y, int z) { return x * y + z; }
constexpr uint mad24(uint x, uint y, uint z) { return x * y + z; }

__SIM_LANEWISE(absdiff) __SIM_LANEWISE(addsat) __SIM_LANEWISE(subsat) __SIM_LANEWISE(hadd)
__SIM_LANEWISE(rhadd) __SIM_LANEWISE(mulhi) __SIM_LANEWISE(madhi) __SIM_LANEWISE(popcount)
__SIM_LANEWISE(clz) __SIM_LANEWISE(ctz) __SIM_LANEWISE(reverse_bits) __SIM_LANEWISE(rotate)
__SIM_LANEWISE(extract_bits) __SIM_LANEWISE(insert_bits) __SIM_LANEWISE(mul24) __SIM_LANEWISE(mad24)

} // namespace metal
