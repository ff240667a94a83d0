// The end of a layer of experts: result[t] = residual[t] + sum over j of weights[t, j] * y[t, j].
//
// Layout: after (batch, length), y is (K, width), the weights are (K) and the residual is (width),
// all with any strides. The result is contiguous.
// Bounds: the grid covers the width along x, and has the tokens along y.
#pragma once

#include <steelkit/rowwise/strided.h>

namespace steelkit {

// A threadgroup is one simdgroup, so that a single token still spreads over many cores.
template <typename T, typename Weight, int K, bool HasResidual>
struct WeightedSum {
  STEELKIT_CONST int kThreads = kLanes;
  STEELKIT_CONST int kCols = 4; // for each lane

  struct Storage {};

  Strided<T> y;
  Strided<Weight> weights;
  int length;
  int width;
  Strided<T> residual;

  STEELKIT_FUNC void run(device T* result, uint3 group, int lane) const thread {
    const Quotient token = divided(group.y, length);
    const int sequence = token.whole;
    const int position = token.rest;
    const int first = (group.x * kLanes + lane) * kCols;
    if (first >= width) {
      return;
    }

    float sums[kCols] = {};
    STEELKIT_UNROLL
    for (int j = 0; j < K; ++j) {
      const float weight = float(weights[sequence][position].at(j));
      add(sums, weight, y[sequence][position][j].from(first), width - first);
    }
    if (HasResidual) {
      add(sums, 1.0f, residual[sequence][position].from(first), width - first);
    }
    STEELKIT_UNROLL
    for (int i = 0; i < kCols; ++i) {
      if (first + i < width) {
        result[group.y * width + first + i] = T(sums[i]);
      }
    }
  }

 private:
  // A column past the last repeats the first, so that no load waits in a branch.
  static STEELKIT_FUNC void add(thread float* sums, float weight, Strided<T> row, int cols) {
    STEELKIT_UNROLL
    for (int i = 0; i < kCols; ++i) {
      sums[i] += weight * float(row.data[i < cols ? i * row.strides[0] : 0]);
    }
  }
};

} // namespace steelkit
