// Tensor elements to and from numbers. Packed elements fill a byte from its low bits.

#include "tensors.h"

namespace __sim {
namespace {

template <typename T>
T& element(u64 base, i64 index) {
  return reinterpret_cast<T*>(base)[index];
}

u32 code(Format format, u64 base, i64 index) {
  int bits = bits_of(format);
  return element<u8>(base, index * bits / 8) >> (index * bits % 8) & ((1 << bits) - 1);
}

// A finite number with a sign, `exponent` bits and `fraction` bits.
float small_float(u32 code, int exponent, int fraction) {
  int biased = code >> fraction & ((1 << exponent) - 1), bias = (1 << (exponent - 1)) - 1;
  int significand = (code & ((1 << fraction) - 1)) | (biased != 0) << fraction;
  float unit = __builtin_bit_cast(float, (127 + (biased ? biased : 1) - bias - fraction) << 23);
  return code >> (exponent + fraction) ? -unit * significand : unit * significand;
}

u16 rounded_to_bfloat(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

} // namespace

double decode(Format format, u64 base, i64 index) {
  switch (format) {
    case Format::f32: return element<float>(base, index);
    case Format::f16: return float(element<_Float16>(base, index));
    case Format::bf16: return __builtin_bit_cast(float, u32(element<u16>(base, index)) << 16);
    case Format::i32: return element<int>(base, index);
    default: break;
  }
  u32 bits = code(format, base, index), sign = 1 << (bits_of(format) - 1);
  switch (format) {
    case Format::i8: case Format::i4: case Format::i2: return int(bits ^ sign) - int(sign);
    case Format::e2m1: return small_float(bits, 2, 1);
    case Format::e4m3: return (bits & 0x7f) == 0x7f ? __builtin_nanf("") : small_float(bits, 4, 3);
    case Format::e5m2: return float(__builtin_bit_cast(_Float16, u16(bits << 8)));
    default: return bits;
  }
}

double scale_of(u64 base, i64 index) {
  u64 exponent = element<u8>(base, index / 32);
  if (exponent == 255) return __builtin_nan("");
  return __builtin_bit_cast(double, (exponent + 1023 - 127) << 52);
}

// Only destinations are encoded, and `value` is a float or an int.
void encode(Format format, u64 base, i64 index, double value) {
  float single = value;
  switch (format) {
    case Format::f16: element<_Float16>(base, index) = _Float16(single); break;
    case Format::bf16: element<u16>(base, index) = rounded_to_bfloat(single); break;
    case Format::i32: element<int>(base, index) = int(i64(value)); break;
    default: element<float>(base, index) = single;
  }
}

} // namespace __sim
