// Rotary embedding of q and k in one launch, after an optional RMS norm of each head.
//
// Pair p of a head turns by the angle scale * (offset + position) * frequency(p), and is multiplied
// by `mscale`, as in YaRN and LongRoPE.
//
// Layout: q and k are (batch, heads, length, HeadDim) with any strides, and results are contiguous.
// Bounds: the grid is exact, with q's groups of heads and then k's along x, and tokens along y.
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

// In place of a Strided<int> with an offset for each sequence.
struct SharedOffset {
  int value;

  STEELKIT_FUNC int at(int) const thread { return value; }
};

// A simdgroup takes kHeads heads of one token, which share their angles. Only the first `Dims`
// elements of a head turn.
template <typename T, int HeadDim, int Dims, bool Traditional, bool Normed>
struct Rope {
  STEELKIT_CONST int kThreads = kLanes;
  STEELKIT_CONST int kHeads = 4;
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
  float scale;
  float eps;
  float mscale;

  template <typename Frequencies, typename Offsets>
  STEELKIT_FUNC void
  run(Frequencies frequencies, Offsets offsets, uint3 group, int lane) const thread {
    const int query_groups = ceil_div(q.count, kHeads);
    const bool is_key = int(group.x) >= query_groups;
    const Heads heads = is_key ? k : q;
    const int first = (group.x - (is_key ? query_groups : 0)) * kHeads;
    const Quotient token = divided(group.y, length);
    const int sequence = token.whole;
    const int position = token.rest;

    // A head past the last repeats the first, so that no load waits in a branch.
    Pairs x[kHeads];
    const Strided<T> of_sequence = heads.x[sequence].from(first);
    const Strided<T> start = of_sequence[0][position].from(column(lane, 0));
    STEELKIT_UNROLL
    for (int i = 0; i < kHeads; ++i) {
      const long step = first + i < heads.count ? i * of_sequence.strides[0] : 0;
      load(x[i], {start.data + step, start.strides}, lane);
    }
    if (Normed) {
      normalize(x, heads.norm, lane);
    }

    const float time = scale * float(long(offsets.at(sequence)) + position);
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (is_below<Dims / 2>(step, lane)) {
        rotate(x, step, time * frequencies.frequency(step * kLanes + lane, Dims / 2));
      }
    }

    STEELKIT_UNROLL
    for (int i = 0; i < kHeads; ++i) {
      const int row = (sequence * heads.count + first + i) * length + position;
      if (first + i < heads.count) {
        store(x[i], heads.result + row * HeadDim, lane);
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

  // `row` starts at the lane's first element, from which the others usually lie at fixed distances.
  // Pairs past the last are zeros.
  static STEELKIT_FUNC void load(thread Pairs& x, Strided<T> row, int lane) {
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const bool exists = is_below<kPairs>(step, lane);
      STEELKIT_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int col = column(exists ? step * kLanes + lane : 0, side);
        const float value = float(row.at(col - column(lane, 0)));
        x[step][side] = exists ? value : 0.0f;
      }
    }
  }

  // x * rsqrt(mean(x^2) + eps) * weight
  STEELKIT_FUNC void normalize(thread Pairs* x, Strided<T> norm, int lane) const thread {
    Pairs weights;
    load(weights, norm.from(column(lane, 0)), lane);
    STEELKIT_UNROLL
    for (int i = 0; i < kHeads; ++i) {
      float squares = 0;
      STEELKIT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        squares += x[i][step][0] * x[i][step][0] + x[i][step][1] * x[i][step][1];
      }
      const float factor = STEELKIT_PRECISE(rsqrt)(metal::simd_sum(squares) / HeadDim + eps);
      STEELKIT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        x[i][step][0] = x[i][step][0] * factor * weights[step][0];
        x[i][step][1] = x[i][step][1] * factor * weights[step][1];
      }
    }
  }

  STEELKIT_FUNC void rotate(thread Pairs* x, int step, float angle) const thread {
    const float cosine = mscale * STEELKIT_PRECISE(cos)(angle);
    const float sine = mscale * STEELKIT_PRECISE(sin)(angle);
    STEELKIT_UNROLL
    for (int i = 0; i < kHeads; ++i) {
      const float a = x[i][step][0], b = x[i][step][1];
      x[i][step][0] = a * cosine - b * sine;
      x[i][step][1] = a * sine + b * cosine;
    }
  }

  static STEELKIT_FUNC void store(const thread Pairs& x, device T* row, int lane) {
    STEELKIT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (is_below<kPairs>(step, lane)) {
        row[column(step * kLanes + lane, 0)] = T(x[step][0]);
        row[column(step * kLanes + lane, 1)] = T(x[step][1]);
      }
    }
  }
};

} // namespace steelkit
