// The end of a layer of experts: result[t] = residual[t] + sum over j of weights[t, j] * y[t, j].
//
// Layout: after (batch, length), y is (K, width), the weights are (K) and the residual is (width),
// all with any strides. The result is contiguous.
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
  int length;
  int width;
  Strided<T> residual;

  STEELKIT_FUNC void run(device T* result, uint3 group, int thread_index) const thread {
    const Quotient token = divided(group.y, length);
    const int sequence = token.whole;
    const int position = token.rest;
    const int col = group.x * kThreads + thread_index;
    if (col >= width) {
      return;
    }
    float sum = 0;
    STEELKIT_UNROLL
    for (int j = 0; j < K; ++j) {
      sum += float(weights[sequence][position].at(j)) * float(y[sequence][position][j].at(col));
    }
    if (HasResidual) {
      sum += float(residual[sequence][position].at(col));
    }
    result[group.y * width + col] = T(sum);
  }
};

} // namespace steelkit
