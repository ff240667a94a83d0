// Epilogues. One is any type with `float apply(float y, Position at) const`: it maps a float32 sum
// to its result while the sum is in a register. A gated product's has `apply(gate, up, at)`.
// It is only ever given positions inside the result.
#pragma once

#include <steelkit/core/operands.h>

namespace steelkit {

// D = A B
struct TransformNone {
  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes>) const thread {
    return y;
  }
};

// D = A B + C
template <typename Operand>
struct TransformAdd {
  Operand c;

  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    return y + float(c.get(at));
  }
};

// D = alpha A B + beta C. As in BLAS, beta = 0 ignores C, NaNs included.
template <typename Operand>
struct TransformAxpby {
  Operand c;
  float alpha;
  float beta;

  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    const float addend = float(c.get(at));
    return alpha * y + (beta == 0 ? 0 : beta * addend);
  }
};

// D = second(first(A B))
template <typename First, typename Second>
struct TransformChain {
  First first;
  Second second;

  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    return second.apply(first.apply(y, at), at);
  }
};

// D = activation(gate(A B0), up(A B1))
template <typename Gate, typename Up, typename Activation>
struct TransformGated {
  Gate gate;
  Up up;
  Activation activation;

  template <int Axes>
  STEELKIT_FUNC float apply(float y0, float y1, Position<Axes> at) const thread {
    return activation.apply(gate.apply(y0, at), up.apply(y1, at), at);
  }
};

// D = NaN where a gather's index was out of range, whatever `inner` would make of it.
template <typename Inner>
struct TransformChosen {
  Inner inner;

  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    return unless_lost(inner.apply(y, at), at.choice);
  }

  template <int Axes>
  STEELKIT_FUNC float apply(float y0, float y1, Position<Axes> at) const thread {
    return unless_lost(inner.apply(y0, y1, at), at.choice);
  }

  static STEELKIT_FUNC float unless_lost(float result, int choice) {
    return choice < 0 ? as_type<float>(0x7FC00000u) : result;
  }
};

// How a main loop calls an epilogue. With one side, `last` is ignored.
template <int Sides, typename Epilogue, int Axes>
STEELKIT_FUNC float
transform(const thread Epilogue& epilogue, float first, float last, Position<Axes> at) {
  if constexpr (Sides == 1) {
    return epilogue.apply(first, at);
  } else {
    return epilogue.apply(first, last, at);
  }
}

} // namespace steelkit
