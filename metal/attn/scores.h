// Score functions (score_mod): from a product q . k to its logit. A score function has
//   apply(qk, at)        the logit, divided by softmax_scale()
//   softmax_scale()      a positive number, which the softmax folds into its exponent
//   derivative(qk, at)   d logit / d qk, for the backward pass
// `at` is always inside the score matrix.
//
// Layout: scores are passed by value.
// Bounds: no memory is read but an additive mask's, at `at`.
#pragma once

#include <steelkit/attn/operands.h>
#include <steelkit/core/math.h>

namespace steelkit {
namespace attn {

// A kernel's settings are one array of integers.
STEELKIT_FUNC float float_of(int bits) { return as_type<float>(bits); }

// logit = scale qk, for a positive scale.
struct ScoreScaled {
  float scale;

  STEELKIT_FUNC float apply(float qk, Indices) const thread { return qk; }
  STEELKIT_FUNC float softmax_scale() const thread { return scale; }
  STEELKIT_FUNC float derivative(float, Indices) const thread { return scale; }
};

// The same for a scale of any sign. It costs one more instruction for each score.
struct ScoreMultiplied {
  float scale;

  STEELKIT_FUNC float apply(float qk, Indices) const thread { return scale * qk; }
  STEELKIT_FUNC float softmax_scale() const thread { return 1; }
  STEELKIT_FUNC float derivative(float, Indices) const thread { return scale; }
};

// logit = cap tanh(scale qk / cap), within 4e-7 cap. A softmax depends only on the absolute error.
struct ScoreCapped {
  float scale;
  float cap;
  float rate;

  static STEELKIT_FUNC ScoreCapped of(float scale, float cap) {
    return {scale, cap, 2 * kLog2E * scale / cap};
  }

  STEELKIT_FUNC float apply(float qk, Indices) const thread {
    return STEELKIT_EXACT(fma)(-2 * cap, tail(qk), cap);
  }

  STEELKIT_FUNC float softmax_scale() const thread { return 1; }

  STEELKIT_FUNC float derivative(float qk, Indices) const thread {
    return 4 * scale * tail(qk) * (1 - tail(qk));
  }

  // (1 - tanh) / 2
  STEELKIT_FUNC float tail(float qk) const thread {
    return metal::fast::divide(1.0f, 1.0f + metal::fast::exp2(rate * qk));
  }
};

// logit = inner's logit + bias[batch, head, query, key]
template <typename Inner, typename T>
struct ScoreBiased {
  Inner inner;
  Heads<T> bias;

  STEELKIT_FUNC float apply(float qk, Indices at) const thread {
    return with_bias(qk, at, float(*head_of(bias, at.batch, at.head).at(at.query, at.key)));
  }

  // For a loop that has loaded the bias itself.
  STEELKIT_FUNC float with_bias(float qk, Indices at, float added) const thread {
    return inner.apply(qk, at) * inner.softmax_scale() + added;
  }

  STEELKIT_FUNC float softmax_scale() const thread { return 1; }
  STEELKIT_FUNC float derivative(float qk, Indices at) const thread {
    return inner.derivative(qk, at);
  }
};

} // namespace attn
} // namespace steelkit
