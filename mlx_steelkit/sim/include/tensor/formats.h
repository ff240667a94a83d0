// Element types, and the combinations that each macOS can multiply.

namespace __sim {

// As in Apple's headers, `const half` is not half, and `char` is not int8_t.
template <typename T> constexpr constant Format format_of = Format::other;
template <> constexpr constant Format format_of<float> = Format::f32;
template <> constexpr constant Format format_of<half> = Format::f16;
template <> constexpr constant Format format_of<bfloat> = Format::bf16;
template <> constexpr constant Format format_of<int> = Format::i32;
template <> constexpr constant Format format_of<int8_t> = Format::i8;
template <> constexpr constant Format format_of<uint8_t> = Format::u8;

} // namespace __sim

#define __SIM_FORMAT_TYPE(name, format) \
  namespace metal { struct name {}; }   \
  template <> constexpr constant __sim::Format __sim::format_of<metal::name> = __sim::Format::format;

#if __SIM_MACOS >= 2604
__SIM_FORMAT_TYPE(int4b_format, i4)
__SIM_FORMAT_TYPE(uint4b_format, u4)
#endif
#if __SIM_MACOS >= 2700
__SIM_FORMAT_TYPE(int2b_format, i2)
__SIM_FORMAT_TYPE(uint2b_format, u2)
__SIM_FORMAT_TYPE(metal_fp4_e2m1_format, e2m1)
__SIM_FORMAT_TYPE(metal_fp8_e4m3_format, e4m3)
__SIM_FORMAT_TYPE(metal_fp8_e5m2_format, e5m2)
#endif

namespace __sim {

constexpr bool is_packed(Format x) { return x >= Format::i4 && x != Format::other; }
constexpr bool is_float(Format x) { return x <= Format::bf16; }
constexpr bool is_signed(Format x) { return x == Format::i8 || x == Format::i4 || x == Format::i2; }

// Whether a times b can go into c. A packed format is declared only where it can be multiplied.
constexpr bool multiplies(Format a, Format b, Format c) {
  auto has = [=](Format x) { return a == x || b == x; };
  if (has(Format::other) || has(Format::i32)) return false;
  if (__SIM_MACOS < 2601 && has(Format::bf16)) return false;
  if (__SIM_MACOS < 2604 && has(Format::u8)) return false;
  if (b >= Format::e2m1) return (a == b || a == Format::f16) && (c == Format::f16 || c == Format::f32);
  if (is_packed(a) || (is_packed(b) && a == Format::f32)) return false;
  if (!is_float(a) && !is_float(b)) return c == Format::i32 && is_signed(a) == is_signed(b);
  return c == Format::f32 || (is_float(c) && has(c) && !has(Format::f32));
}

} // namespace __sim
