// A router: the K highest scores of each row and their indices, with a softmax before or after.
//
// The results are a slice of a stable sort that puts NaN last, as in MLX's argpartition on a GPU.
// They are the last K of the scores, or with `Descending` the first K of the negated scores.
// With `HasValues` the scores only choose, and the weights come from those values.
//
// Layout: scores and values are (batch, length, count) with any strides. Results are contiguous.
// Bounds: the grid is (length, batch), and K <= count <= Capacity.
#pragma once

#include <steelkit/rowwise/strided.h>

namespace steelkit {

// What becomes of the K scores.
enum class Weights { AsTheyAre, Normalized, Softmax };

// A simdgroup takes a row. It finds one score in each round, which the lane of that number keeps.
template <
    typename T, int Capacity, int K, bool SoftmaxFirst, bool Descending, bool HasValues,
    Weights Kind>
struct TopK {
  STEELKIT_CONST int kThreads = kLanes;
  STEELKIT_CONST int kSteps = Capacity / kLanes;

  static_assert(K <= kLanes && Capacity % kLanes == 0, "a lane keeps one result");

  struct Storage {};

  Strided<T> scores;
  int length;
  int count;
  Strided<T> values;

  STEELKIT_FUNC void run(device uint* indices, device T* weights, uint3 at, int lane) const thread {
    const Strided<T> row = scores[at.y][at.x];
    float x[kSteps];
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      x[step] = float(row.at(mirrored(lesser(step * kLanes + lane, count - 1))));
    }
    if (SoftmaxFirst) {
      softmax<kSteps>(x, count, lane);
    }

    // Probabilities are compared once they are rounded to T, where more of them tie.
    uint keys[kSteps];
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      keys[step] = step * kLanes + lane < count ? key_of(float(T(x[step]))) : 0;
    }

    uint kept_key = 0;
    uint kept_place = 0;
    STEELKIT_ROLLED
    for (int rank = 0; rank < K; ++rank) {
      uint best = keys[0];
      uint place = lane;
      STEELKIT_UNROLL
      for (int step = 1; step < kSteps; ++step) {
        place = keys[step] >= best ? step * kLanes + lane : place;
        best = keys[step] >= best ? keys[step] : best;
      }
      const uint highest = metal::simd_max(best);
      place = metal::simd_max(best == highest ? place : 0u);
      STEELKIT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        keys[step] = place == uint(step * kLanes + lane) ? 0 : keys[step];
      }
      kept_key = lane == rank ? highest : kept_key;
      kept_place = lane == rank ? place : kept_place;
    }

    const int index = mirrored(kept_place);
    const float chosen = HasValues ? float(values[at.y][at.x].at(index)) : value_of(kept_key);
    float weight[1] = {lane < K ? chosen : 0.0f};
    if (Kind == Weights::Normalized) {
      weight[0] /= metal::simd_sum(weight[0]);
    } else if (Kind == Weights::Softmax) {
      softmax<1>(weight, K, lane);
    }
    if (lane < K) {
      const int slot = (at.y * length + at.x) * K + (Descending ? lane : K - 1 - lane);
      indices[slot] = index;
      weights[slot] = T(weight[0]);
    }
  }

 private:
  STEELKIT_CONST uint kSign = 0x80000000u;
  STEELKIT_CONST uint kInfinity = 0x7F800000u;

  // Between a place and an index. The later place wins a tie.
  STEELKIT_FUNC int mirrored(int place) const thread {
    return Descending ? count - 1 - place : place;
  }

  // Keys order as their values do, and 0 is left for a place that is empty or taken.
  static STEELKIT_FUNC uint key_of(float value) {
    const uint bits = as_type<uint>(value);
    const uint magnitude = bits & ~kSign;
    const uint key = bits & kSign ? kSign - magnitude : kSign + magnitude;
    return magnitude <= kInfinity ? key : Descending ? 1u : ~0u;
  }

  static STEELKIT_FUNC float value_of(uint key) {
    return as_type<float>(key >= kSign ? key - kSign : 0u - key);
  }

  // Of the first `width` values that the lanes hold between them.
  template <int Steps>
  static STEELKIT_FUNC void softmax(thread float* x, int width, int lane) {
    float row_max = neg_inf();
    STEELKIT_UNROLL
    for (int step = 0; step < Steps; ++step) {
      x[step] = step * kLanes + lane < width ? x[step] : neg_inf();
      row_max = STEELKIT_EXACT(fmax)(row_max, x[step]);
    }
    row_max = metal::simd_max(row_max);
    float row_sum = 0;
    STEELKIT_UNROLL
    for (int step = 0; step < Steps; ++step) {
      x[step] = STEELKIT_PRECISE(exp)(x[step] - row_max);
      row_sum += x[step];
    }
    const float factor = 1.0f / metal::simd_sum(row_sum);
    STEELKIT_UNROLL
    for (int step = 0; step < Steps; ++step) {
      x[step] *= factor;
    }
  }
};

} // namespace steelkit
