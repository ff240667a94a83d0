// <metal_math>, <metal_common> and <metal_relational>.
//
// Each function is computed in float by the host's libm, so `fast` and `precise` agree,
// except in tanh.
// The __metal_ spellings are Apple's built-ins, which MLX's preamble calls for bfloat.

#define __METAL_MAYBE_FAST_MATH__ 0
#define __METAL_FAST_MATH__ 1
#define __METAL_PRECISE_MATH__ 0

#define __SIM_LIBM_UNARY(apply)                                                               \
  apply(acos) apply(acosh) apply(asin) apply(asinh) apply(atan) apply(atanh) apply(ceil)      \
  apply(cos) apply(cosh) apply(exp) apply(exp2) apply(fabs) apply(floor) apply(log)           \
  apply(log10) apply(log2) apply(rint) apply(round) apply(sin) apply(sinh) apply(sqrt)        \
  apply(tan) apply(trunc)
#define __SIM_LIBM_BINARY(apply) \
  apply(atan2) apply(copysign) apply(fdim) apply(fmax) apply(fmin) apply(fmod) apply(pow)

#define __SIM_FROM_LIBM_1(name) \
  inline float __metal_##name(float x, int = 0) { return __builtin_##name##f(x); }
#define __SIM_FROM_LIBM_2(name) \
  inline float __metal_##name(float x, float y, int = 0) { return __builtin_##name##f(x, y); }

__SIM_LIBM_UNARY(__SIM_FROM_LIBM_1)
__SIM_LIBM_BINARY(__SIM_FROM_LIBM_2)

// Apple's fast tanh is this quotient, which is NaN once the exponential overflows, past 44.36.
inline float __metal_tanh(float x, int fast) {
  if (!fast) return __builtin_tanhf(x);
  const float growth = __metal_exp(2.0f * x);
  return (growth - 1.0f) / (growth + 1.0f);
}

inline float __metal_rsqrt(float x, int = 0) { return 1.0f / __metal_sqrt(x); }
inline float __metal_exp10(float x, int = 0) { return __metal_pow(10.0f, x); }
inline float __metal_divide(float x, float y, int = 0) { return x / y; }
inline float __metal_powr(float x, float y, int = 0) { return x < 0 ? NAN : __metal_pow(x, y); }
inline float __metal_fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float __metal_ldexp(float x, int k, int = 0) { return __builtin_ldexpf(x, k); }
inline float __metal_nextafter(float x, float y) { return __builtin_nextafterf(x, y); }

inline float __metal_frexp(float x, thread int* exponent) {
  bool ordinary = x != 0 && __builtin_isfinite(x);
  *exponent = ordinary ? __builtin_ilogbf(x) + 1 : 0;
  return __metal_ldexp(x, -*exponent);
}

inline float __metal_fract(float x, int = 0) {
  return x != x ? x : __metal_fmin(x - __metal_floor(x), 0x1.fffffep-1f);
}

// The argument is reduced first, so that zeros fall exactly on the integers.
inline float __metal_sinpi(float x, int = 0) {
  float nearest = __metal_rint(x), value = __metal_sin(M_PI_F * (x - nearest));
  return __metal_fmod(nearest, 2.0f) == 0 ? value : -value;
}
inline float __metal_cospi(float x, int = 0) {
  return __metal_sinpi(0.5f - __metal_fabs(__metal_fmod(x, 2.0f)));
}
inline float __metal_tanpi(float x, int = 0) { return __metal_sinpi(x) / __metal_cospi(x); }

inline float __metal_fmax3(float x, float y, float z, int = 0) {
  return __metal_fmax(__metal_fmax(x, y), z);
}
inline float __metal_fmin3(float x, float y, float z, int = 0) {
  return __metal_fmin(__metal_fmin(x, y), z);
}
inline float __metal_fmedian3(float x, float y, float z, int = 0) {
  return __metal_fmax(__metal_fmin(x, y), __metal_fmin(__metal_fmax(x, y), z));
}

// A function of one to three arguments, for float, half and vectors of either.
#define __SIM_FLOAT_1(name, value)                         \
  inline float name(float x) { return value; }             \
  inline half name(half x) { return half(name(float(x))); } \
  __SIM_LANEWISE(name)
#define __SIM_FLOAT_2(name, value)                                           \
  inline float name(float x, float y) { return value; }                      \
  inline half name(half x, half y) { return half(name(float(x), float(y))); } \
  __SIM_LANEWISE(name)
#define __SIM_FLOAT_3(name, value)                                                             \
  inline float name(float x, float y, float z) { return value; }                               \
  inline half name(half x, half y, half z) { return half(name(float(x), float(y), float(z))); } \
  __SIM_LANEWISE(name)

#define __SIM_BUILTIN_1(name) __SIM_FLOAT_1(name, __metal_##name(x))
#define __SIM_BUILTIN_2(name) __SIM_FLOAT_2(name, __metal_##name(x, y))
#define __SIM_BUILTIN_3(name) __SIM_FLOAT_3(name, __metal_##name(x, y, z))

#define __SIM_WITH_OUTPUT(T)                                                          \
  inline T frexp(T x, thread int& exponent) { return T(__metal_frexp(x, &exponent)); } \
  inline T ldexp(T x, int exponent) { return T(__metal_ldexp(x, exponent)); }         \
  inline T modf(T x, thread T& whole) { return whole = trunc(x), x - whole; }         \
  inline T sincos(T x, thread T& cosine) { return cosine = cos(x), sin(x); }          \
  template <int N> vec<T, N> sincos(vec<T, N> x, thread vec<T, N>& cosine) {          \
    return cosine = cos(x), sin(x);                                                   \
  }                                                                                   \
  inline int ilogb(T x) { return __builtin_ilogbf(x); }

#define __SIM_MATH_FUNCTIONS(mode)                                                            \
  __SIM_LIBM_UNARY(__SIM_BUILTIN_1)                                                           \
  __SIM_LIBM_BINARY(__SIM_BUILTIN_2)                                                          \
  __SIM_BUILTIN_1(rsqrt) __SIM_BUILTIN_1(exp10) __SIM_BUILTIN_1(fract)                        \
  __SIM_BUILTIN_1(sinpi) __SIM_BUILTIN_1(cospi) __SIM_BUILTIN_1(tanpi)                        \
  __SIM_BUILTIN_2(divide) __SIM_BUILTIN_2(powr) __SIM_BUILTIN_3(fma)                          \
  __SIM_BUILTIN_3(fmax3) __SIM_BUILTIN_3(fmin3) __SIM_BUILTIN_3(fmedian3)                     \
  __SIM_FLOAT_1(tanh, __metal_tanh(x, mode))                                                  \
  __SIM_FLOAT_1(abs, __metal_fabs(x))                                                         \
  __SIM_FLOAT_2(max, __metal_fmax(x, y))                                                      \
  __SIM_FLOAT_2(min, __metal_fmin(x, y))                                                      \
  __SIM_FLOAT_3(max3, __metal_fmax3(x, y, z))                                                 \
  __SIM_FLOAT_3(min3, __metal_fmin3(x, y, z))                                                 \
  __SIM_FLOAT_3(median3, __metal_fmedian3(x, y, z))                                           \
  __SIM_FLOAT_3(clamp, __metal_fmin(__metal_fmax(x, y), z))                                   \
  __SIM_FLOAT_1(saturate, clamp(x, 0.0f, 1.0f))                                               \
  __SIM_WITH_OUTPUT(float) __SIM_WITH_OUTPUT(half) __SIM_LANEWISE(ldexp)

namespace metal {

__SIM_MATH_FUNCTIONS(__METAL_MAYBE_FAST_MATH__)
namespace fast { __SIM_MATH_FUNCTIONS(__METAL_FAST_MATH__) }
namespace precise { __SIM_MATH_FUNCTIONS(__METAL_PRECISE_MATH__) }

inline float nextafter(float x, float y) { return __metal_nextafter(x, y); }
inline float __hermite(float t) { return t * t * (3.0f - 2.0f * t); }

__SIM_FLOAT_1(sign, x != x ? 0.0f : x == 0 ? x : copysign(1.0f, x))
__SIM_FLOAT_2(step, y < x ? 0.0f : 1.0f)
__SIM_FLOAT_3(mix, x + (y - x) * z)
__SIM_FLOAT_3(smoothstep, __hermite(saturate((z - x) / (y - x))))

#define __SIM_CLASSIFY(name)                                \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(half x) { return __builtin_##name(x); }  \
  __SIM_LANEWISE(name)

__SIM_CLASSIFY(isnan) __SIM_CLASSIFY(isinf) __SIM_CLASSIFY(isfinite) __SIM_CLASSIFY(isnormal)

inline bool signbit(float x) { return as_type<int>(x) < 0; }
inline bool isunordered(float x, float y) { return x != x || y != y; }
inline bool isordered(float x, float y) { return !isunordered(x, y); }
__SIM_LANEWISE(signbit) __SIM_LANEWISE(isunordered) __SIM_LANEWISE(isordered)

#define __SIM_SELECT(T) \
  constexpr T select(T if_false, T if_true, bool which) { return which ? if_true : if_false; }

__SIM_SELECT(bool) __SIM_SELECT(half) __SIM_SELECT(bfloat) __SIM_SELECT(float)
__SIM_SELECT(char) __SIM_SELECT(short) __SIM_SELECT(int) __SIM_SELECT(long) __SIM_SELECT(int8_t)
__SIM_SELECT(uchar) __SIM_SELECT(ushort) __SIM_SELECT(uint) __SIM_SELECT(ulong)
__SIM_LANEWISE(select)

constexpr bool any(bool x) { return x; }
constexpr bool all(bool x) { return x; }

template <int N, bool P>
constexpr bool any(__vec<bool, N, P> lanes) {
  for (int i = 0; i < N; i++) if (lanes[i]) return true;
  return false;
}

template <int N, bool P>
constexpr bool all(__vec<bool, N, P> lanes) { return !any(!lanes); }

} // namespace metal
