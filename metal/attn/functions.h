// Score functions and tests that were traced from Python. Each is a struct of tables and of the
// values that no place changes, with
//   evaluate(qk, b, h, q_idx, kv_idx)    the Logit; its slope only in a backward kernel
//   evaluate(b, h, q_idx, kv_idx)        whether the key is seen
// They clamp their own lookups, so any q_idx is safe, and any kv_idx from 0 up. They
// avoid branches, so that a compiler finds once what is the same along a tile's row or column.
//
// Layout: tables are flat and contiguous.
// Bounds: only the tables are read.
#pragma once

#include <steelkit/attn/scores.h>
#include <steelkit/core/math.h>

namespace steelkit {
namespace attn {

// q_idx is the query's row plus an offset, which may wrap around.
struct Offset {
  int offset;

  static STEELKIT_FUNC Offset of(const device int* given) { return {given[0]}; }
  STEELKIT_FUNC int q_idx(Place at) const thread { return int(uint(at.query) + uint(offset)); }
};

struct OffsetByBatch {
  const device int* offsets;

  static STEELKIT_FUNC OffsetByBatch of(const device int* given) { return {given}; }
  STEELKIT_FUNC int q_idx(Place at) const thread { return Offset{offsets[at.batch]}.q_idx(at); }
};

struct Logit {
  float value;
  float slope; // d value / d score
};

// logit = function(scale qk). The function applies the scale, with any factors of its own.
template <typename Function, typename Origin>
struct ScoreTraced {
  Function function;
  Origin origin;
  float scale;

  STEELKIT_FUNC float apply(float qk, Place at) const thread { return logit(qk, at).value; }
  STEELKIT_FUNC float factor() const thread { return 1; }

  // A logit of -inf has no weight, and its slope, often infinite, must not turn that into NaN.
  STEELKIT_FUNC float slope(float qk, Place at) const thread {
    const Logit found = logit(qk, at);
    return found.value == as_type<float>(0xFF800000u) ? 0 : scale * found.slope;
  }

  STEELKIT_FUNC Logit logit(float qk, Place at) const thread {
    return function.evaluate(qk, at.batch, at.head, origin.q_idx(at), at.key);
  }
};

template <typename Function, typename Origin>
struct TestTraced {
  Function function;
  Origin origin;

  STEELKIT_FUNC bool sees(Place at) const thread {
    return function.evaluate(at.batch, at.head, origin.q_idx(at), at.key);
  }
};

// Leaner forms of core/math.h's, for the innermost loop.

STEELKIT_FUNC int index(int i, int extent) {
  return lesser(greater(i + (i < 0 ? extent : 0), 0), extent - 1);
}

// tanh(x) from 2 x log2(e), within 4e-7 and also within 5e-5 of itself. That suits a term of a
// logit: a softmax feels only the absolute error.
STEELKIT_FUNC float tanh_of_exponent(float exponent) {
  const float tail = metal::fast::divide(1.0f, 1.0f + metal::fast::exp2(exponent));
  const float far = STEELKIT_EXACT(fma)(-2.0f, tail, 1.0f);
  return math::abs(exponent) < 0.023f ? exponent * (0.5f / kLog2E) : far;
}

// Loses a unit in the last place for each doubling between 1 and the result.
STEELKIT_FUNC float coarse_power(float x, float y) {
  const float exponent = y * math::log2(math::abs(x));
  const float size = metal::fast::exp2(y == 0 || math::abs(x) == 1 ? 0 : exponent);
  const float sign = math::rint(y / 2) == y / 2 ? 1 : -1;
  return size * (x >= 0 || y == 0 ? 1 : math::rint(y) == y ? sign : as_type<float>(0x7FC00000u));
}

} // namespace attn
} // namespace steelkit
