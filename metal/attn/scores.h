// Score functions: from a product q . k to its logit. A score function has
//   apply(qk, at)   the logit, over factor()
//   factor()        a positive number, which the softmax folds into its exponent
//   slope(qk, at)   d logit / d qk, for the backward pass
// `at` is always inside the score matrix.
//
// Layout: scores are passed by value.
// Bounds: no memory is read but an additive mask's, at `at`.
#pragma once

#include <steelkit/attn/operands.h>

namespace steelkit {
namespace attn {

STEELKIT_CONST float kLog2E = 1.44269504f;

// A kernel's settings are one array of integers.
STEELKIT_FUNC float float_of(int bits) { return as_type<float>(bits); }

// logit = scale qk, for a positive scale.
struct ScoreScaled {
  float scale;

  STEELKIT_FUNC float apply(float qk, Place) const thread { return qk; }
  STEELKIT_FUNC float factor() const thread { return scale; }
  STEELKIT_FUNC float slope(float, Place) const thread { return scale; }
};

// The same for any scale, at one more instruction a score.
struct ScoreMultiplied {
  float scale;

  STEELKIT_FUNC float apply(float qk, Place) const thread { return scale * qk; }
  STEELKIT_FUNC float factor() const thread { return 1; }
  STEELKIT_FUNC float slope(float, Place) const thread { return scale; }
};

// logit = cap tanh(scale qk / cap), within 4e-7 cap: a softmax feels only the absolute error.
struct ScoreCapped {
  float scale;
  float cap;
  float rate;

  static STEELKIT_FUNC ScoreCapped of(float scale, float cap) {
    return {scale, cap, 2 * kLog2E * scale / cap};
  }

  STEELKIT_FUNC float apply(float qk, Place) const thread {
    return STEELKIT_EXACT(fma)(-2 * cap, tail(qk), cap);
  }

  STEELKIT_FUNC float factor() const thread { return 1; }

  STEELKIT_FUNC float slope(float qk, Place) const thread {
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

  STEELKIT_FUNC float apply(float qk, Place at) const thread {
    const float added = float(*head_of(bias, at.batch, at.head).at(at.query, at.key));
    return inner.apply(qk, at) * inner.factor() + added;
  }

  STEELKIT_FUNC float factor() const thread { return 1; }
  STEELKIT_FUNC float slope(float qk, Place at) const thread { return inner.slope(qk, at); }
};

} // namespace attn
} // namespace steelkit
