// The scalar functions that traced epilogues call, with MLX's results for NaNs, signs and zeros.
// Floating-point values of every width are floats here. No argument is undefined behaviour.
#pragma once

#include <steelkit/core/platform.h>

namespace steelkit {

STEELKIT_CONST float kLog2E = 1.44269504f;
STEELKIT_CONST float kLowest = -3.40282347e38f; // of the finite floats

namespace math {

#define STEELKIT_FROM_LIBRARY(name) \
  STEELKIT_FUNC float name(float x) { return STEELKIT_PRECISE(name)(x); }
STEELKIT_FROM_LIBRARY(exp)
STEELKIT_FROM_LIBRARY(log)
STEELKIT_FROM_LIBRARY(log2)
STEELKIT_FROM_LIBRARY(log10)
STEELKIT_FROM_LIBRARY(sqrt)
STEELKIT_FROM_LIBRARY(rsqrt)
STEELKIT_FROM_LIBRARY(sin)
STEELKIT_FROM_LIBRARY(cos)
STEELKIT_FROM_LIBRARY(tan)
STEELKIT_FROM_LIBRARY(asin)
STEELKIT_FROM_LIBRARY(acos)
STEELKIT_FROM_LIBRARY(atan)
STEELKIT_FROM_LIBRARY(sinh)
STEELKIT_FROM_LIBRARY(cosh)
STEELKIT_FROM_LIBRARY(tanh)
STEELKIT_FROM_LIBRARY(asinh)
STEELKIT_FROM_LIBRARY(acosh)
STEELKIT_FROM_LIBRARY(atanh)
#undef STEELKIT_FROM_LIBRARY

STEELKIT_FUNC float floor(float x) { return STEELKIT_EXACT(floor)(x); }
STEELKIT_FUNC float ceil(float x) { return STEELKIT_EXACT(ceil)(x); }
STEELKIT_FUNC float rint(float x) { return STEELKIT_EXACT(rint)(x); }
STEELKIT_FUNC float abs(float x) { return STEELKIT_EXACT(fabs)(x); }
STEELKIT_FUNC float atan2(float y, float x) { return STEELKIT_PRECISE(atan2)(y, x); }
STEELKIT_FUNC float power(float x, float y) { return STEELKIT_PRECISE(pow)(x, y); }
STEELKIT_FUNC float divide(float x, float y) { return x / y; }
STEELKIT_FUNC float floor_divide(float x, float y) { return floor(x / y); }

// Within 2.5 units in the last place. Past 2^126 the hardware's reciprocal is zero.
STEELKIT_FUNC float fast_divide(float x, float y) {
  const float scale = abs(y) > 8e37f ? 0.125f : 1.0f;
  return metal::fast::divide(x * scale, y * scale);
}

// Takes the divisor's sign, as in Python.
STEELKIT_FUNC float remainder(float x, float y) {
  const float rest = STEELKIT_PRECISE(fmod)(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// A NaN on either side is the result.
template <typename T>
STEELKIT_FUNC T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <typename T>
STEELKIT_FUNC T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <typename T>
STEELKIT_FUNC T sign(T x) { return T(int(x > T(0)) - int(x < T(0))); }

// Coefficients run from the highest power down.
STEELKIT_FUNC float polynomial(float, float sum) { return sum; }
template <typename... Rest>
STEELKIT_FUNC float polynomial(float x, float sum, float next, Rest... rest) {
  return polynomial(x, STEELKIT_EXACT(fma)(sum, x, next), rest...);
}

STEELKIT_FUNC float sigmoid(float x) {
  return metal::fast::divide(1.0f, 1.0f + metal::fast::exp2(-kLog2E * x));
}

// The quotient undoes the rounding of 1 + x.
STEELKIT_FUNC float log1p(float x) {
  const float sum = 1.0f + x;
  return sum == 1.0f ? x : x > 1e7f ? log(sum) : log(sum) * (x / (sum - 1.0f));
}

STEELKIT_FUNC float expm1(float x) {
  const float series = polynomial(
      x, 1 / 40320.0f, 1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f);
  return abs(x) < 0.5f ? x * series : exp(x) - 1.0f;
}

STEELKIT_FUNC float logaddexp(float x, float y) {
  const float gap = x == y ? 0.0f : -abs(x - y); // equal infinities have no difference
  return maximum(x, y) + log1p(exp(gap));
}

// 1 - 2^(a P(a)) for a = |x|, with P a minimax fit on [1/32, 4] that falls ever faster beyond.
// Below 1/32 that would cancel, and two terms of the series are enough. Within 3e-6, relatively.
STEELKIT_FUNC float erf(float x) {
  const float a = abs(x);
  const float fit = polynomial(
      a, -5.61077941e-05f, 0.000529731857f, -0.00174705801f, -0.000382474129f, 0.0279401261f,
      -0.148354277f, -0.918439448f, -1.62790728f);
  const float far = STEELKIT_EXACT(copysign)(1.0f - metal::fast::exp2(a * fit), x);
  return a < 0.03125f ? x * polynomial(x * x, -0.376126389f, 1.12837917f) : far;
}

// GELU's 1 + erf(x) has no use for erf's small digits near 0, so a shorter fit serves. Within 7e-7.
STEELKIT_FUNC float one_plus_erf(float x) {
  const float a = abs(x);
  const float fit =
      polynomial(a, -0.0029441027f, 0.0295898591f, -0.148665431f, -0.918509444f, -1.627889f);
  const float tail = metal::fast::exp2(a * fit);
  return x < 0 ? tail : 2.0f - tail;
}

// x P(w) for w = -log(1 - x^2), with minimax fits: in w for the middle, in its root for the tails.
STEELKIT_FUNC float erfinv(float x) {
  const float w = -log((1.0f - x) * (1.0f + x));
  const float middle = polynomial(
      w - 2.5f, 2.84925559e-08f, 3.43751907e-07f, -3.52837628e-06f, -4.39700989e-06f,
      0.000218600486f, -0.00125370699f, -0.00417770585f, 0.246640727f, 1.50140941f);
  const float tail = polynomial(
      sqrt(w) - 3.0f, -4.28958774e-05f, 0.00108041463f, -0.00352264429f, 0.00586065697f,
      -0.00766585162f, 0.00942008011f, 1.00167692f, 2.83297729f);
  return x * (abs(x) == 1.0f ? w : w < 5.0f ? middle : tail);
}

// Integers. Division by zero gives zero, and the one quotient that overflows wraps.

template <typename T>
STEELKIT_FUNC bool is_negative(T x) { return x < T(0); }

template <typename T>
STEELKIT_FUNC T abs(T x) { return is_negative(x) ? T(0 - uint64_t(x)) : x; }

template <typename T>
STEELKIT_FUNC T divide(T x, T y) {
  return y == T(0) ? T(0) : is_negative(y) && y == T(-1) ? T(0 - uint64_t(x)) : T(x / y);
}

template <typename T>
STEELKIT_FUNC T floor_divide(T x, T y) {
  const T quotient = divide(x, y);
  const bool rounded_up = y != T(0) && is_negative(x) != is_negative(y) && T(quotient * y) != x;
  return T(quotient - T(rounded_up));
}

// MSL leaves % undefined for negative operands.
template <typename T>
STEELKIT_FUNC T remainder(T x, T y) {
  return y == T(0) ? T(0) : T(uint64_t(x) - uint64_t(floor_divide(x, y)) * uint64_t(y));
}

template <typename T>
STEELKIT_FUNC T power(T base, T exponent) {
  uint64_t result = !is_negative(exponent);
  uint64_t square = uint64_t(base);
  for (uint64_t bits = uint64_t(exponent); bits && result; bits >>= 1, square *= square) {
    result *= bits & 1 ? square : 1;
  }
  return T(result);
}

template <typename T>
STEELKIT_FUNC T shift_left(T x, T by) {
  return T(uint64_t(x) << (by & (sizeof(T) == 8 ? 63 : 31)));
}
template <typename T>
STEELKIT_FUNC T shift_right(T x, T by) { return T(x >> (by & (sizeof(T) == 8 ? 63 : 31))); }

// A place on an axis: a negative index counts from the end, and the rest are clamped.
template <typename T>
STEELKIT_FUNC int index(T i, int extent) {
  const int64_t wrapped = int64_t(i) + extent;
  return is_negative(i) ? int(wrapped < 0 ? 0 : wrapped) : clamped(i, extent - 1);
}

} // namespace math
} // namespace steelkit
