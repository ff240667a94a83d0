// Epilogues. One is any type with `float apply(float y, Position at) const`: it maps a float32 sum
// to its result while the sum is in a register. A gated product's has `apply(gate, up, at)`.
// It is only ever given positions inside the result.
//
// Layout: each operand has its own, as in core/operands.h.
// Bounds: none is checked here.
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

// D = nvfp4's global scale times A B. Quantizing mapped that value to E2M1's and E4M3's largest.
struct TransformGlobalScale {
  PerColumn<float> by_expert;

  template <int Axes>
  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    return y * (by_expert.at(greater(at.choice, 0)) / (6 * 448));
  }
};

// D = A B + L R, a LoRA update: L is M x Rank and R is Rank x N, or one such for each expert.
template <typename L, typename R, int Axes, int Rank>
struct TransformLowRank {
  Tensor<L, Axes> left;
  View<R> right;
  long expert_stride;

  STEELKIT_FUNC float apply(float y, Position<Axes> at) const thread {
    const device L* row = left.matrix(at.batch).at(at.row, 0);
    const device R* column = right.at(0, at.col) + greater(at.choice, 0) * expert_stride;
    float update = 0;
    STEELKIT_SHARING(Rank)
    for (int i = 0; i < Rank; ++i, row += left.first.col_stride, column += right.row_stride) {
      update += float(*row) * float(*column);
    }
    return y + update;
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
    return choice < 0 ? quiet_nan() : result;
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
