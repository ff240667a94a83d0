// Prologues. One changes A on its way to the multiplier, so that a product computes A' B with
//
//   A'[r, k] = factor(total of row r, K) * apply(A[r, k], k),  total = sum over k of term(A[r, k])
//
// It is any type with these three, all in float32:
//
//   Run<float, N> apply(Run<T, N> x, int k) const    of the N steps from k, a multiple of N
//   float term(float x) const
//   float factor(float total, int K) const
//
// A loop that multiplies in float32 keeps RowTotals as it reads A, and scales its sums at the end.
// One that rounds A' to 16 bits needs the factor first, to stay in range, and has MeasuredRows.
//
// Layout: A has any strides. A norm's weight is contiguous.
// Bounds: apply() is only given steps inside A. A tile must have one span, which is all of K.
#pragma once

#include <steelkit/core/view.h>

namespace steelkit {

// A' = A
struct NoPrologue {
  template <typename T, int N>
  STEELKIT_FUNC Run<T, N> apply(Run<T, N> x, int) const thread { return x; }

  STEELKIT_FUNC float term(float) const thread { return 0; }
  STEELKIT_FUNC float factor(float, int) const thread { return 1; }
};

template <typename Prologue>
struct HasPrologue {
  STEELKIT_CONST bool kValue = true;
};

template <>
struct HasPrologue<NoPrologue> {
  STEELKIT_CONST bool kValue = false;
};

// A' = A weight / sqrt(mean of A^2 + eps), along each row. Unless `Weighted`, the weight is 1.
template <typename W, bool Weighted = true>
struct RmsNorm {
  float eps;
  const device W* weight;

  template <typename T, int N>
  STEELKIT_FUNC Run<float, N> apply(Run<T, N> x, int k) const thread {
    Run<W, N> scales;
    if constexpr (Weighted) {
      scales = View<W>{weight, 0, 1, 1, k + N}.template gathered<N>(0, k);
    }
    Run<float, N> scaled;
    STEELKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      scaled.values[i] = Weighted ? x.at(i) * scales.at(i) : x.at(i);
    }
    return scaled;
  }

  STEELKIT_FUNC float term(float x) const thread { return x * x; }

  STEELKIT_FUNC float factor(float total, int K) const thread {
    return STEELKIT_PRECISE(rsqrt)(total / float(K) + eps);
  }
};

// A lane's part of the totals of `Rows` rows. Each element must be added by one lane, once.
template <typename Prologue, int Rows>
struct RowTotals {
  Prologue prologue;
  float parts[Rows];

  template <typename T, int N>
  STEELKIT_FUNC void add(int row, Run<T, N> x) thread {
    if constexpr (HasPrologue<Prologue>::kValue) {
      STEELKIT_UNROLL
      for (int i = 0; i < N; ++i) {
        parts[row] += prologue.term(x.at(i));
      }
    }
  }

  // Adds the run from step `k` of a row, and gives what to multiply in its place.
  template <typename T, int N>
  STEELKIT_FUNC auto take(int row, Run<T, N> x, int k) thread {
    add(row, x);
    return prologue.apply(x, k);
  }

  // The same for one element, in two halves.
  STEELKIT_FUNC void add(int row, float x) thread { add(row, Run<float, 1>{{x}}); }

  STEELKIT_FUNC float applied(float x, int k) const thread {
    return prologue.apply(Run<float, 1>{{x}}, k).at(0);
  }

  // Where the simdgroup has added all of K. Every lane must call it, each with a row of its own.
  STEELKIT_FUNC float factor(int row, int K) const thread {
    float mine = 0;
    if constexpr (HasPrologue<Prologue>::kValue) {
      STEELKIT_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const float total = metal::simd_sum(parts[i]);
        mine = i == 0 || i == row ? total : mine;
      }
    }
    return prologue.factor(mine, K);
  }
};

// A tile's rows of A', element by element, from a first pass over them.
template <typename Prologue>
struct MeasuredRows {
  Prologue prologue;
  const threadgroup float* factors;
  int top; // the corner that value() counts from
  int left;
  int rows;
  int K;

  // The first `rows` of `a`, with room for as many `factors`. The whole threadgroup must call it.
  template <int Threads, typename T>
  static STEELKIT_FUNC MeasuredRows
  of(Prologue prologue, View<T> a, int rows, threadgroup float* factors, Worker worker) {
    constexpr int kRun = 16 / sizeof(T);
    const int whole = a.template has_runs<kRun>() ? a.cols - a.cols % kRun : 0;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); // the last ones have been read
    STEELKIT_ROLLED
    for (int row = worker.simdgroup; row < rows; row += Threads / kLanes) {
      const View<T> line = a.from(row, 0);
      RowTotals<Prologue, 1> total = {prologue, {}};
      STEELKIT_STREAMING
      for (int k = worker.lane * kRun; k < whole; k += kLanes * kRun) {
        total.add(0, line.template run<kRun>(0, k));
      }
      STEELKIT_ROLLED
      for (int k = whole + worker.lane; k < a.cols; k += kLanes) {
        total.add(0, line.template run<1>(0, k));
      }
      const float factor = total.factor(0, a.cols);
      if (worker.lane == 0) {
        factors[row] = factor;
      }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return {prologue, factors, 0, 0, rows, a.cols};
  }

  STEELKIT_FUNC MeasuredRows from(int row, int col) const thread {
    return {prologue, factors, top + row, left + col, rows, K};
  }

  // A'[row, col], given that element of A. Past K it is zero, unless `inside` promises that it is
  // not there. A row past the last repeats its factor.
  template <typename T>
  STEELKIT_FUNC T value(T x, int row, int col, bool inside = false) const thread {
    const int k = inside ? left + col : lesser(left + col, K - 1);
    const float scaled = prologue.apply(Run<T, 1>{{x}}, k).at(0);
    return T(inside || left + col < K ? factors[lesser(top + row, rows - 1)] * scaled : 0.0f);
  }

  // The same for a run, which must be inside.
  template <typename T, int N>
  STEELKIT_FUNC Run<T, N> values(Run<T, N> x, int row, int col) const thread {
    const Run<float, N> scaled = prologue.apply(x, left + col);
    const float factor = factors[lesser(top + row, rows - 1)];
    STEELKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      x.values[i] = T(factor * scaled.at(i));
    }
    return x;
  }
};

template <>
struct MeasuredRows<NoPrologue> {
  STEELKIT_FUNC MeasuredRows from(int, int) const thread { return {}; }

  template <typename T>
  STEELKIT_FUNC T value(T x, int, int, bool = false) const thread { return x; }
};

// A loop's `Own` threadgroup memory, and the factors of a tile's rows if it needs them.
template <typename Own, typename Prologue, int Rows>
struct WithFactors {
  Own own;
  float factors[Rows];
};

template <typename Own, int Rows>
struct WithFactors<Own, NoPrologue, Rows> {
  Own own;
};

template <int Threads, typename Prologue, typename Work, typename Storage>
STEELKIT_FUNC MeasuredRows<Prologue> measured(
    Prologue prologue, const thread Work& tile, threadgroup Storage& storage, Worker worker) {
  if constexpr (HasPrologue<Prologue>::kValue) {
    return MeasuredRows<Prologue>::template of<Threads>(
        prologue, tile.a.from(tile.origin.row, 0), tile.rows, storage.factors, worker);
  } else {
    return {};
  }
}

} // namespace steelkit
