// A score_mod or mask_mod that was traced from Python. Each is a struct that holds the function's
// tables and the values that are the same for every score. It has one of
//   evaluate(qk, b, h, q_idx, kv_idx)    the Logit, with its derivative in a backward kernel
//   evaluate(b, h, q_idx, kv_idx)        whether the query sees the key
// They clamp their own lookups, so any q_idx is safe, and any kv_idx from 0 up. They have no
// branches, so that the compiler can hoist what is the same along a tile's row or column.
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
  STEELKIT_FUNC int q_idx(Indices at) const thread { return int(uint(at.query) + uint(offset)); }
};

struct OffsetByBatch {
  const device int* offsets;

  static STEELKIT_FUNC OffsetByBatch of(const device int* given) { return {given}; }
  STEELKIT_FUNC int q_idx(Indices at) const thread { return Offset{offsets[at.batch]}.q_idx(at); }
};

struct Logit {
  float value;
  float derivative; // d value / d score
};

// logit = function(scale qk). The function applies the scale, with any factors of its own.
template <typename Function, typename Origin>
struct ScoreTraced {
  Function function;
  Origin origin;
  float scale;

  STEELKIT_FUNC float apply(float qk, Indices at) const thread { return logit(qk, at).value; }
  STEELKIT_FUNC float softmax_scale() const thread { return 1; }

  // A logit of -inf has P = 0. Its derivative is often infinite, and must not make dS a NaN.
  STEELKIT_FUNC float derivative(float qk, Indices at) const thread {
    const Logit found = logit(qk, at);
    return found.value == neg_inf() ? 0 : scale * found.derivative;
  }

  STEELKIT_FUNC Logit logit(float qk, Indices at) const thread {
    return function.evaluate(qk, at.batch, at.head, origin.q_idx(at), at.key);
  }
};

template <typename Function, typename Origin>
struct MaskTraced {
  Function function;
  Origin origin;

  STEELKIT_FUNC bool sees(Indices at) const thread {
    return function.evaluate(at.batch, at.head, origin.q_idx(at), at.key);
  }
};

// Cheaper forms of the functions in core/math.h, for the innermost loop.

STEELKIT_FUNC int index(int i, int extent) {
  return lesser(greater(i + (i < 0 ? extent : 0), 0), extent - 1);
}

// tanh(x), given 2 x log2(e). The absolute error is within 4e-7, and the relative within 5e-5. That
// suits a term of a logit, because a softmax depends only on the absolute error.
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
  return size * (x >= 0 || y == 0 ? 1 : math::rint(y) == y ? sign : quiet_nan());
}

} // namespace attn
} // namespace steelkit
