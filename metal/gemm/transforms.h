// Epilogues. One is any type with `float apply(float y, Position at) const`: it maps a float32 sum
// to its result while the sum is in a register. It is only ever given positions inside the result.
// An operand is any type with `float operator[](Position)`, such as Tensor or PerColumn.
#pragma once

#include <steelkit/core/tensor.h>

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
    return y + c[at];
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
    const float addend = c[at];
    return alpha * y + (beta == 0 ? 0 : beta * addend);
  }
};

} // namespace steelkit
