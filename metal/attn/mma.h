// Attention's two products, on 8x8 simdgroup matrices, for a strip of rows and a Panel of lines:
//
//   Kept    scores += rows lines^T      the rows stay in registers for the whole tile
//   Sums    sums += weights lines       the weights are the scores, changed in place
//
// Layout: the members of a team take turns at steps of kWidth columns. A product does not care
// which column sits in which fragment, so a step's columns are dealt out to its kRun fragments in
// the order that makes each lane's share adjacent. No line is transposed, and all move as vectors.
// Bounds: only the Dim columns are touched. All lanes of a simdgroup must multiply together.
#pragma once

#include <steelkit/attn/team.h>

namespace steelkit {
namespace attn {

template <typename Shape, int Dim>
struct Steps {
  // As wide as shares the columns out evenly, up to BK.
  STEELKIT_CONST int kWidth = power_in(Shape::BK | greater(8, power_in(Dim) / Shape::WN));
  STEELKIT_CONST int kRun = kWidth / Fragment::kSize;
  STEELKIT_CONST int kCount = ceil_div(Dim, kWidth * Shape::WN);

  // The last turn may not reach every member.
  static STEELKIT_FUNC bool has(Seat<Shape> seat, int step) {
    return (step + 1) * Shape::WN * kWidth <= Dim || col(seat, step, 0) < Dim;
  }

  // The first of the kRun columns that stand for a fragment's row or column `slot`.
  static STEELKIT_FUNC int col(Seat<Shape> seat, int step, int slot) {
    return (step * Shape::WN + seat.member) * kWidth + slot * kRun;
  }
};

// 16-bit operands stay narrow, at one register a fragment. Products are summed in float32.
template <typename T, typename Shape, int Dim>
struct Kept {
  using Scores = Fragments<Seat<Shape>::kFragments>;

  // The lane's row is `row` of `source`, or zeros if it does not exist.
  STEELKIT_FUNC Kept(View<T> source, int row, bool exists, Seat<Shape> seat) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      Run<T, 2 * kRun> run = {};
      if (exists && S::has(seat, step)) {
        run = source.template gathered<2 * kRun>(row, S::col(seat, step, Fragment::col(seat.lane)));
      }
      STEELKIT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        rows[step][i] = Fragment::of(run.values[i], run.values[kRun + i]);
      }
    }
  }

  // Over this member's columns. The team's scores are the sum of its members'.
  template <typename Lines>
  STEELKIT_FUNC void multiply(Lines lines, Seat<Shape> seat, thread Scores& scores) const thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(seat, step)) {
        const int col = S::col(seat, step, Fragment::row(seat.lane));
        STEELKIT_UNROLL
        for (int n = 0; n < Seat<Shape>::kFragments; ++n) {
          const Run<T, kRun> left = lines.template run<kRun>(seat.line(2 * n), col);
          const Run<T, kRun> right = lines.template run<kRun>(seat.line(2 * n + 1), col);
          STEELKIT_UNROLL
          for (int i = 0; i < kRun; ++i) {
            metal::simdgroup_multiply_accumulate(
                scores.matrices[n], rows[step][i], Fragment::of(left.values[i], right.values[i]),
                scores.matrices[n]);
          }
        }
      }
      separate_steps();
    }
  }

 private:
  using S = Steps<Shape, Dim>;
  STEELKIT_CONST int kRun = S::kRun;

  metal::simdgroup_matrix<T, 8, 8> rows[S::kCount][kRun];
};

template <typename Shape, int Dim>
struct Sums {
  using S = Steps<Shape, Dim>;
  using Weights = Fragments<Seat<Shape>::kFragments>;
  STEELKIT_CONST int kRun = S::kRun;

  Fragments<kRun> steps[S::kCount];

  STEELKIT_FUNC Sums() thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      steps[step] = Fragments<kRun>::zeros();
    }
  }

  template <typename Lines>
  STEELKIT_FUNC void add(Weights weights, Lines lines, Seat<Shape> seat) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(seat, step)) {
        const int col = S::col(seat, step, Fragment::col(seat.lane));
        STEELKIT_UNROLL
        for (int n = 0; n < Seat<Shape>::kFragments; ++n) {
          const int line = seat.first_line(n) + Fragment::row(seat.lane);
          const auto run = lines.template run<2 * kRun>(line, col);
          STEELKIT_UNROLL
          for (int i = 0; i < kRun; ++i) {
            metal::simdgroup_multiply_accumulate(
                steps[step].matrices[i], weights.matrices[n],
                Fragment::of(run.values[2 * i], run.values[2 * i + 1]), steps[step].matrices[i]);
          }
        }
      }
      separate_steps();
    }
  }

  // The factor is that of the lane's row.
  STEELKIT_FUNC void scale(float factor) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * kRun; ++i) {
        steps[step].set(i, factor * steps[step].get(i));
      }
    }
  }

  // `row` is where the lane's row starts.
  template <typename U>
  STEELKIT_FUNC void store(device U* row, Seat<Shape> seat) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      Run<U, 2 * kRun> run;
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * kRun; ++i) {
        run.values[i] = U(steps[step].get(i));
      }
      if (S::has(seat, step)) {
        const int col = S::col(seat, step, Fragment::col(seat.lane));
        *reinterpret_cast<device Run<U, 2 * kRun>*>(row + col) = run;
      }
    }
  }
};

} // namespace attn
} // namespace steelkit
