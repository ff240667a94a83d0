// Attention's two products on 8x8 simdgroup matrices, for one row group and one block:
//
//   ResidentTile    S += Q K^T    Q is read once for the whole tile
//   OutputTile      O += P V      P is in the registers that held S
//
// The backward loop uses the same two on other operands. The block of K or V is a SharedTile, or
// else eight rows that the simdgroup has fetched from device memory into registers.
//
// Layout: the head dim is cut into steps of kWidth columns, which go to the WN dim slices in turn.
// The order of the columns does not matter to a product, so a step's columns are permuted among its
// kRun fragments to make each lane's adjacent. So all loads are vectors, and K needs no transpose.
// Bounds: only the Dim columns are touched. All lanes of a simdgroup must multiply together.
#pragma once

#include <steelkit/attn/partition.h>
#include <steelkit/attn/prefetch.h>

namespace steelkit {
namespace attn {

template <typename Shape, int Dim>
struct DimSteps {
  // The widest step, up to BK, that divides the columns evenly among the dim slices.
  STEELKIT_CONST int kWidth = power_in(Shape::BK | greater(8, power_in(Dim) / Shape::WN));
  STEELKIT_CONST int kRun = kWidth / Fragment::kSize;
  STEELKIT_CONST int kCount = ceil_div(Dim, kWidth * Shape::WN);

  // Some dim slices may have no last step.
  static STEELKIT_FUNC bool has(ThreadCoord<Shape> coord, int step) {
    return (step + 1) * Shape::WN * kWidth <= Dim || col(coord, step, 0) < Dim;
  }

  // The first of the kRun columns that stand for a fragment's row or column `slot`.
  static STEELKIT_FUNC int col(ThreadCoord<Shape> coord, int step, int slot) {
    return (step * Shape::WN + coord.dim_slice) * kWidth + slot * kRun;
  }

  // A lane's runs of N columns, one for each step, from each of a few rows.
  template <typename Matrix, int N, int Rows>
  using Fetched = Prefetch<Matrix, Dim, N, Rows, kCount, Shape::WN * kWidth>;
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

// Of 32 KB, a ResidentTile's Storage takes 16 bytes even when nothing is spilled.
STEELKIT_CONST int kThreadgroupBytes = 32768 - 16;

// If the tile fits in `FreeBytes` of threadgroup memory, it is spilled there, which leaves the
// registers to O. A thread reads only what it wrote, so this needs no barrier.
template <typename T, typename Shape, int Dim, int FreeBytes = 0>
struct ResidentTile {
 private:
  using S = DimSteps<Shape, Dim>;
  using Scores = Fragments<ThreadCoord<Shape>::kFragments>;
  STEELKIT_CONST int kRun = S::kRun;
  using Step = Run<T, 2 * kRun>;

  STEELKIT_CONST bool kSpills = int(sizeof(Step)) * S::kCount * Shape::kThreads <= FreeBytes;

  typename S::template Fetched<View<T>, 2 * kRun, 1> rows;
  threadgroup Step* spilled;

 public:
  struct alignas(16) Storage {
    Run<T, kSpills ? 2 * kRun : 1> steps[kSpills ? S::kCount * Shape::kThreads : 1];
  };

  // The lane's row is `row` of `source`, which must exist.
  STEELKIT_FUNC void load(View<T> source, int row, ThreadCoord<Shape> coord) thread {
    rows = rows.of(source, row, 0, S::col(coord, 0, Fragment::col(coord.lane)));
  }

  STEELKIT_FUNC void spill(threadgroup Storage& slots, int index) thread {
    if constexpr (kSpills) {
      spilled = slots.steps + index;
      STEELKIT_UNROLL
      for (int step = 0; step < S::kCount; ++step) {
        spilled[step * Shape::kThreads] = rows.runs[0][step];
      }
    }
  }

  // In a loop with no other barrier, this stops the compiler from hoisting Q back into registers.
  STEELKIT_FUNC void keep_spilled() const thread {
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  // S += Q K^T, over this dim slice's columns. The caller adds up the slices.
  template <typename Block>
  STEELKIT_FUNC void
  multiply(Block block, ThreadCoord<Shape> coord, thread Scores& scores) const thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(coord, step)) {
        const int col = S::col(coord, step, Fragment::row(coord.lane));
        STEELKIT_UNROLL
        for (int n = 0; n < ThreadCoord<Shape>::kFragments; ++n) {
          multiply_step(
              step, block.template run<kRun>(coord.score_col(2 * n), col),
              block.template run<kRun>(coord.score_col(2 * n + 1), col), scores.matrices[n]);
        }
      }
      separate_steps();
    }
  }

  // Fetches the lane's part of K, for its key slice of the block that starts at key `first`.
  template <typename Matrix>
  static STEELKIT_FUNC auto fetch(Matrix source, int first, ThreadCoord<Shape> coord) {
    const int col = S::col(coord, 0, Fragment::row(coord.lane));
    return S::template Fetched<Matrix, kRun, 2>::of(source, first, coord.score_col(0), col);
  }

  template <typename Block>
  STEELKIT_FUNC void multiply_fetched(
      const thread Block& block, ThreadCoord<Shape> coord, thread Scores& scores) const thread {
    // Two accumulators, so that an MMA need not wait for the one before it.
    Fragments<2> halves = Fragments<2>::zeros();
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(coord, step)) {
        multiply_step(step, block.runs[0][step], block.runs[1][step], halves.matrices[step % 2]);
      }
    }
    scores.set(0, scores.get(0) + halves.get(0) + halves.get(2));
    scores.set(1, scores.get(1) + halves.get(1) + halves.get(3));
  }

 private:
  template <typename Row>
  STEELKIT_FUNC void
  multiply_step(int step, Row left, Row right, thread Fragment::Matrix& scores) const thread {
    Step own = rows.runs[0][step];
    if constexpr (kSpills) {
      own = spilled[step * Shape::kThreads];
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
struct OutputTile {
  using S = DimSteps<Shape, Dim>;
  using Scores = Fragments<ThreadCoord<Shape>::kFragments>;
  STEELKIT_CONST int kRun = S::kRun;

  Fragments<kRun> steps[S::kCount];

  STEELKIT_FUNC OutputTile() thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      steps[step] = Fragments<kRun>::zeros();
    }
  }

  // O += P V
  template <typename Block>
  STEELKIT_FUNC void multiply_add(Scores p, Block block, ThreadCoord<Shape> coord) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(coord, step)) {
        const int col = S::col(coord, step, Fragment::col(coord.lane));
        STEELKIT_UNROLL
        for (int n = 0; n < ThreadCoord<Shape>::kFragments; ++n) {
          const int row = coord.fragment_col(n) + Fragment::row(coord.lane);
          multiply_add_step(step, p.matrices[n], block.template run<2 * kRun>(row, col));
        }
      }
      separate_steps();
    }
  }

  // Fetches the lane's part of V, for its key slice of the block that starts at key `first`.
  template <typename Matrix>
  static STEELKIT_FUNC auto fetch(Matrix source, int first, ThreadCoord<Shape> coord) {
    const int row = coord.fragment_col(0) + Fragment::row(coord.lane);
    const int col = S::col(coord, 0, Fragment::col(coord.lane));
    return S::template Fetched<Matrix, 2 * kRun, 1>::of(source, first, row, col);
  }

  template <typename Block>
  STEELKIT_FUNC void
  multiply_add_fetched(Scores p, const thread Block& block, ThreadCoord<Shape> coord) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      if (S::has(coord, step)) {
        multiply_add_step(step, p.matrices[0], block.runs[0][step]);
      }
    }
  }

  template <typename Row>
  STEELKIT_FUNC void multiply_add_step(int step, Fragment::Matrix p, Row row) thread {
    STEELKIT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      metal::simdgroup_multiply_accumulate(
          steps[step].matrices[i], p,
          Fragment::of(operand(row, 2 * i), operand(row, 2 * i + 1)), steps[step].matrices[i]);
    }
  }

  // Multiplies the lane's row by `factor`.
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
  STEELKIT_FUNC void store(device U* row, ThreadCoord<Shape> coord) thread {
    STEELKIT_UNROLL
    for (int step = 0; step < S::kCount; ++step) {
      Run<U, 2 * kRun> run;
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * kRun; ++i) {
        run.values[i] = U(steps[step].get(i));
      }
      if (S::has(coord, step)) {
        const int col = S::col(coord, step, Fragment::col(coord.lane));
        *reinterpret_cast<device Run<U, 2 * kRun>*>(row + col) = run;
      }
    }
  }
};

} // namespace attn
} // namespace steelkit
