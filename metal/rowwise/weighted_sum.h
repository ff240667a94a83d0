// The end of a layer of experts: result[t] = residual[t] + sum over j of weights[t, j] * y[t, j].
//
// Layout: y is (tokens, K, width), the weights (tokens, K) and the residual (tokens, width), all
// with any strides. The result is contiguous.
// Bounds: the grid covers the width along x, and has the tokens along y.
#pragma once

#include <steelkit/rowwise/strided.h>

namespace steelkit {

// A thread takes one result, so that a single token still spreads over many cores.
template <typename T, typename Weight, int K, bool HasResidual>
struct WeightedSum {
  STEELKIT_CONST int kThreads = 128;

  struct Storage {};

  Strided<T> y;
  Strided<Weight> weights;
  int width;
  Strided<T> residual;

  STEELKIT_FUNC void run(device T* result, uint3 group, int thread_index) const thread {
    const int token = group.y;
    const int col = group.x * kThreads + thread_index;
    if (col >= width) {
      return;
    }
    float sum = 0;
    STEELKIT_UNROLL
    for (int j = 0; j < K; ++j) {
      sum += float(weights[token].at(j)) * float(y[token][j].at(col));
    }
    result[token * width + col] = T(HasResidual ? float(residual[token].at(col)) + sum : sum);
  }
};

} // namespace steelkit
