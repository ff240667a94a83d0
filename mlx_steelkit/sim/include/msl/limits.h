// <metal_limits>, and the numeric constants.

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define HUGE_VALF INFINITY
#define HUGE_VALH half(INFINITY)
#define MAXFLOAT FLT_MAX
#define MAXHALF HALF_MAX

#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define FLT_MANT_DIG 24
#define FLT_MAX_EXP 128
#define FLT_MIN_EXP (-125)
#define HALF_MANT_DIG 11
#define HALF_MAX_EXP 16
#define HALF_MIN_EXP (-13)
#define HALF_MAX 65504.0h
#define HALF_MIN 0x1p-14h
#define HALF_EPSILON 0x1p-10h

#define CHAR_BIT 8
#define CHAR_MAX 127
#define CHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul

#define M_E_F 2.718281828459f
#define M_LOG2E_F 1.442695040889f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.693147180560f
#define M_LN10_F 2.302585092994f
#define M_PI_F 3.141592653590f
#define M_PI_2_F 1.570796326795f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.128379167096f
#define M_SQRT2_F 1.414213562373f
#define M_SQRT1_2_F 0.707106781187f

#define M_E_H half(M_E_F)
#define M_LOG2E_H half(M_LOG2E_F)
#define M_LOG10E_H half(M_LOG10E_F)
#define M_LN2_H half(M_LN2_F)
#define M_LN10_H half(M_LN10_F)
#define M_PI_H half(M_PI_F)
#define M_PI_2_H half(M_PI_2_F)
#define M_PI_4_H half(M_PI_4_F)
#define M_1_PI_H half(M_1_PI_F)
#define M_2_PI_H half(M_2_PI_F)
#define M_2_SQRTPI_H half(M_2_SQRTPI_F)
#define M_SQRT2_H half(M_SQRT2_F)
#define M_SQRT1_2_H half(M_SQRT1_2_F)

namespace metal {

template <typename T>
struct numeric_limits {
  static constexpr constant bool is_integer = true, has_infinity = false, has_quiet_NaN = false;
  static constexpr constant bool is_signed = __is_signed(T);
  static constexpr constant int digits = __is_same(T, bool) ? 1 : 8 * sizeof(T) - is_signed;
  static constexpr T max() { return T(~0ul >> (64 - digits)); }
  static constexpr T min() { return is_signed ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return T(0); }
  static constexpr T infinity() { return T(0); }
  static constexpr T quiet_NaN() { return T(0); }
};

#define __SIM_FLOAT_LIMITS(T, significand, exponent, smallest, largest)                            \
  template <>                                                                                      \
  struct numeric_limits<T> {                                                                       \
    static constexpr constant bool is_integer = false, has_infinity = true, has_quiet_NaN = true; \
    static constexpr constant bool is_signed = true;                                               \
    static constexpr constant int digits = significand;                                            \
    static constexpr constant int max_exponent = exponent, min_exponent = 3 - exponent;            \
    static constexpr T max() { return T(largest); }                                                \
    static constexpr T min() { return T(smallest); }                                               \
    static constexpr T lowest() { return T(-largest); }                                            \
    static constexpr T epsilon() { return T(2.0f / (1 << significand)); }                          \
    static constexpr T denorm_min() { return T(smallest * float(epsilon())); }                     \
    static constexpr T infinity() { return T(INFINITY); }                                          \
    static constexpr T quiet_NaN() { return T(NAN); }                                              \
  };

__SIM_FLOAT_LIMITS(float, 24, 128, FLT_MIN, FLT_MAX)
__SIM_FLOAT_LIMITS(half, 11, 16, 0x1p-14f, 65504.0f)
__SIM_FLOAT_LIMITS(bfloat, 8, 128, FLT_MIN, 0x1.fep127f)

} // namespace metal
