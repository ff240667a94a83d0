// Attention's two products, on 8x8 simdgroup matrices, for a strip of rows and a block of lines:
//
//   Kept    scores += rows lines^T      the rows are read once for the whole tile
//   Sums    sums += weights lines       the weights are the scores, changed in place
//
// The lines are a Panel's, or else eight that a team fetches from device memory for itself.
//
// Layout: the members of a team take turns at steps of kWidth columns. A product does not care
// which column sits in which fragment, so a step's columns are dealt out to its kRun fragments in
// the order that makes each lane's share adjacent. No line is transposed, and all move as vectors.
// Bounds: only the Dim columns are touched. All lanes of a simdgroup must multiply together.
#pragma once

#include <steelkit/attn/burst.h>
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

  // A lane's runs of N columns, one for each step, from each of a few lines.
  template <typename Matrix, int N, int Lines>
  using Share = Burst<Matrix, Dim, N, Lines, kCount, Shape::WN * kWidth>;
};

// 16-bit operands stay narrow, at one register a fragment. Products are summed in float32.
template <typename T, int N>
STEELKIT_FUNC T operand(const thread Run<T, N>& run, int i) {
  return run.values[i];
}

template <typename Format, int N>
STEELKIT_FUNC float operand(const thread QuantizedRun<Format, N>& run, int i) {
  return run.at(i);
}

STEELKIT_CONST int kThreadgroupBytes = 32768 - 16;

// Where they fit in `Room` bytes of threadgroup memory, the rows are parked there, which leaves the
// registers to the sums. A thread reads only what it wrote, so this needs no barrier.
template <typename T, typename Shape, int Dim, int Room = 0>
struct Kept {
 private:
  using S = Steps<Shape, Dim>;
  using Scores = Fragments<Seat<Shape>::kFragments>;
  STEELKIT_CONST int kRun = S::kRun;
  using Step = Run<T, 2 * kRun>;

  STEELKIT_CONST bool kParks = int(sizeof(Step)) * S::kCount * Shape::kThreads <= Room;

  typename S::template Share<View<T>, 2 * kRun, 1> rows;
  threadgroup Step* parked;

 public:
  struct alignas(16) Slots {
    Run<T, kParks ? 2 * kRun : 1> steps[kParks ? S::kCount * Shape::kThreads : 1];
  };

  // The lane's row is `row` of `source`, which must exist.
  STEELKIT_FUNC void load(View<T> source, int row, Seat<Shape> seat) thread {
    rows = rows.of(source, row, 0, S::col(seat, 0, Fragment::col(seat.lane)));
  }

  STEELKIT_FUNC void park(threadgroup Slots& slots, int index) thread {
    if constexpr (kParks) {
      parked = slots.steps + index;
      STEELKIT_UNROLL
      for (int step = 0; step < S::kCount; ++step) {
        parked[step * Shape::kThreads] = rows.runs[0][step];
      }
    }
  }

  // In a loop with no other barrier, this keeps the compiler from bringing the rows back for good.
  STEELKIT_FUNC void reread() const thread {
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);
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
          multiply_step(
              step, lines.template run<kRun>(seat.line(2 * n), col),
              lines.template run<kRun>(seat.line(2 * n + 1), col), scores.matrices[n]);
        }
      }
      separate_steps();
    }
  }

  // The lane's share of its team's lines, in the block from line `first`.
  template <typename Matrix>
  static STEELKIT_FUNC auto fetch(Matrix source, int first, Seat<Shape> seat) {
    const int col = S::col(seat, 0, Fragment::row(seat.lane));
    return S::template Share<Matrix, kRun, 2>::of(source, first, seat.line(0), col);
  }

  template <typename Lines>
  STEELKIT_FUNC void multiply_fetched(
      const thread Lines& lines, Seat<Shape> seat, thread Scores& scores) const thread {
    // Two sums, so that an MMA need not wait for the one before it.
    Fragments<2> halves = Fragments<2>::zeros();
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(seat, step)) {
        multiply_step(step, lines.runs[0][step], lines.runs[1][step], halves.matrices[step % 2]);
      }
    }
    scores.set(0, scores.get(0) + halves.get(0) + halves.get(2));
    scores.set(1, scores.get(1) + halves.get(1) + halves.get(3));
  }

 private:
  template <typename Line>
  STEELKIT_FUNC void
  multiply_step(int step, Line left, Line right, thread Fragment::Matrix& scores) const thread {
    Step own = rows.runs[0][step];
    if constexpr (kParks) {
      own = parked[step * Shape::kThreads];
    }
    STEELKIT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      metal::simdgroup_multiply_accumulate(
          scores, Fragment::of(own.values[i], own.values[kRun + i]),
          Fragment::of(operand(left, i), operand(right, i)), scores);
    }
  }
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
          add_step(step, weights.matrices[n], lines.template run<2 * kRun>(line, col));
        }
      }
      separate_steps();
    }
  }

  // The lane's share of its team's lines, in the block from line `first`.
  template <typename Matrix>
  static STEELKIT_FUNC auto fetch(Matrix source, int first, Seat<Shape> seat) {
    const int line = seat.first_line(0) + Fragment::row(seat.lane);
    const int col = S::col(seat, 0, Fragment::col(seat.lane));
    return S::template Share<Matrix, 2 * kRun, 1>::of(source, first, line, col);
  }

  template <typename Lines>
  STEELKIT_FUNC void
  add_fetched(Weights weights, const thread Lines& lines, Seat<Shape> seat) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(seat, step)) {
        add_step(step, weights.matrices[0], lines.runs[0][step]);
      }
    }
  }

  template <typename Line>
  STEELKIT_FUNC void add_step(int step, Fragment::Matrix weights, Line line) thread {
    STEELKIT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      metal::simdgroup_multiply_accumulate(
          steps[step].matrices[i], weights,
          Fragment::of(operand(line, 2 * i), operand(line, 2 * i + 1)), steps[step].matrices[i]);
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
