// Rotary embedding of q and k in one launch, after an optional RMS norm of each head.
//
// Pair p of a head turns by the angle scale * (offset + position) * frequency(p).
//
// Layout: q and k are (batch, heads, length, HeadDim) with any strides, and results are contiguous.
// Bounds: the grid is exact, with the heads of q and then of k along x, and the tokens along y.
#pragma once

#include <steelkit/rowwise/strided.h>

namespace steelkit {

// base^(-p / pairs), by the steps of MLX's kernels: they rotated the keys that are in the cache.
struct PowersOfBase {
  float log2_base;

  STEELKIT_FUNC float frequency(int pair, int pairs) const thread {
    return STEELKIT_PRECISE(exp2)(-(float(pair) / float(pairs)) * log2_base);
  }
};

// What mx.fast.rope calls `freqs` are the reciprocals.
struct Wavelengths {
  Strided<float> values;

  STEELKIT_FUNC float frequency(int pair, int) const thread {
    return 1.0f / values.at(pair);
  }
};

// A simdgroup takes one head of one token. Only its first `Dims` elements turn.
template <typename T, int HeadDim, int Dims, bool Traditional, bool Normed>
struct Rope {
  STEELKIT_CONST int kThreads = kLanes;
  STEELKIT_CONST int kPairs = HeadDim / 2;
  STEELKIT_CONST int kSteps = ceil_div(kPairs, kLanes);

  static_assert(HeadDim % 2 == 0 && Dims % 2 == 0 && Dims <= HeadDim, "a head is made of pairs");

  struct Storage {};

  using Pairs = float[kSteps][2]; // a lane's share of a head

  struct Heads {
    Strided<T> x;
    int count;
    device T* result;
    Strided<T> norm;
  };

  Heads q;
  Heads k;
  int length;
  Strided<int> offsets;
  float scale;
  float eps;

  template <typename Frequencies>
  STEELKIT_FUNC void run(Frequencies frequencies, uint3 group, int lane) const thread {
    const bool is_key = int(group.x) >= q.count;
    const Heads heads = is_key ? k : q;
    const int head = group.x - (is_key ? q.count : 0);
    const Quotient token = divided(group.y, length);
    const int sequence = token.whole;
    const int position = token.rest;
    const float time = scale * float(long(offsets.at(sequence)) + position);

    Pairs x;
    load(x, heads.x[sequence][head][position], lane);
    if (Normed) {
      normalize(x, heads.norm, lane);
    }

    const int row = (sequence * heads.count + head) * length + position;
    device T* result = heads.result + row * HeadDim;
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int pair = step * kLanes + lane;
      float a = x[step][0];
      float b = x[step][1];
      if (is_below<Dims / 2>(step, lane)) {
        const float angle = time * frequencies.frequency(pair, Dims / 2);
        const float cosine = STEELKIT_PRECISE(cos)(angle);
        const float sine = STEELKIT_PRECISE(sin)(angle);
        a = x[step][0] * cosine - x[step][1] * sine;
        b = x[step][0] * sine + x[step][1] * cosine;
      }
      if (is_below<kPairs>(step, lane)) {
        result[column(pair, 0)] = T(a);
        result[column(pair, 1)] = T(b);
      }
    }
  }

 private:
  // Whether the lane's pair is among the first `Count`. For a whole step it is a constant.
  template <int Count>
  static STEELKIT_FUNC bool is_below(int step, int lane) {
    return (step + 1) * kLanes <= Count || step * kLanes + lane < Count;
  }

  // Pairs that turn are neighbours if `Traditional`, and otherwise Dims / 2 apart.
  static STEELKIT_FUNC int column(int pair, int side) {
    const bool is_split = !Traditional && (Dims == HeadDim || pair < Dims / 2);
    return is_split ? pair + side * (Dims / 2) : 2 * pair + side;
  }

  // Pairs past the last are zeros.
  static STEELKIT_FUNC void load(thread Pairs& x, Strided<T> row, int lane) {
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const bool exists = is_below<kPairs>(step, lane);
      STEELKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        const float value = float(row.at(column(exists ? step * kLanes + lane : 0, side)));
        x[step][side] = exists ? value : 0.0f;
      }
    }
  }

  // x * rsqrt(mean(x^2) + eps) * weight
  STEELKIT_FUNC void normalize(thread Pairs& x, Strided<T> norm, int lane) const thread {
    Pairs weights;
    load(weights, norm, lane);
    float squares = 0;
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      squares += x[step][0] * x[step][0] + x[step][1] * x[step][1];
    }
    const float factor = STEELKIT_PRECISE(rsqrt)(metal::simd_sum(squares) / HeadDim + eps);
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      x[step][0] = x[step][0] * factor * weights[step][0];
      x[step][1] = x[step][1] * factor * weights[step][1];
    }
  }
};

} // namespace steelkit
