// BlockMMA: a threadgroup's BM x BN float32 accumulator, on 8x8 simdgroup matrices.
//
// Layout: simdgroup (i, j) of WM x WN owns the (i, j)th block of TM x TN fragments. Operand tiles
// are BlockLoader's: A is BM x BK and B is BK x BN (BN x BK with TransposeB), in padded rows.
// A gated product's second B tile follows its first.
// Bounds: store_result writes the whole tile; store_result_safe only the given corner of it.
#pragma once

#include <metal_simdgroup_matrix>
#include <steelkit/core/tile.h>
#include <steelkit/gemm/loader.h>
#include <steelkit/gemm/reductions.h>

namespace steelkit {

// A lane holds two adjacent elements of an 8x8 fragment. With lane bits b4..b0 they are in row
// (b4 b2 b1), from column (b3 b0 0). Apple does not specify this; the first-use check tests it.
struct Fragment {
  STEELKIT_CONST int kSize = 8;
  using Matrix = metal::simdgroup_matrix<float, 8, 8>;
  using RowLanes = ShuffledLanes<1, 8>; // the four that share a row

  static STEELKIT_FUNC int row(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
  static STEELKIT_FUNC int col(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }

  template <typename T>
  static STEELKIT_FUNC metal::simdgroup_matrix<T, 8, 8> of(T left, T right) {
    metal::simdgroup_matrix<T, 8, 8> matrix;
    matrix.thread_elements()[0] = left;
    matrix.thread_elements()[1] = right;
    return matrix;
  }
};

// Stops the compiler from hoisting every step's fragments into registers at once.
STEELKIT_FUNC void separate_steps() { metal::simdgroup_barrier(metal::mem_flags::mem_none); }

template <typename T, typename Shape, bool TransposeB = false>
struct BlockMMA {
  STEELKIT_CONST int TM = Shape::BM / (Shape::WM * Fragment::kSize);
  STEELKIT_CONST int TN = Shape::BN / (Shape::WN * Fragment::kSize);

  static_assert(Shape::BM % (Shape::WM * Fragment::kSize) == 0, "BM must be a multiple of 8 * WM");
  static_assert(Shape::BN % (Shape::WN * Fragment::kSize) == 0, "BN must be a multiple of 8 * WN");
  static_assert(Shape::BK % Fragment::kSize == 0, "BK must be a multiple of 8");

  STEELKIT_FUNC BlockMMA(int simdgroup, int lane) thread {
    row = simdgroup / Shape::WN * TM * Fragment::kSize + Fragment::row(lane);
    col = simdgroup % Shape::WN * TN * Fragment::kSize + Fragment::col(lane);
    a_offset = row * kARow + Fragment::col(lane);
    b_offset = Fragment::row(lane) * kBRow + col * kBCol;
    STEELKIT_UNROLL
    for (int i = 0; i < TM * kAcross; ++i) {
      sums[i] = Fragment::of(0.0f, 0.0f);
    }
  }

  // sums += scale A B. Every thread of the simdgroup must call it.
  STEELKIT_FUNC void
  mma(const threadgroup T* a_tile, const threadgroup T* b_tile, float scale = 1) thread {
    STEELKIT_UNROLL
    for (int k = 0; k < Shape::BK; k += Fragment::kSize) {
      separate_steps();
      step(a_tile + k, b_tile + k * kBRow, scale);
    }
  }

  // `out` starts at the tile's corner, which stands at `origin` in the result.
  template <typename U, typename Epilogue = TransformNone, int Axes = 0>
  STEELKIT_FUNC void
  store_result(Output<U> out, Epilogue epilogue = {}, Position<Axes> origin = {}) thread {
    store<false>(out, Shape::BM, Shape::BN, epilogue, origin);
  }

  template <typename U, typename Epilogue = TransformNone, int Axes = 0>
  STEELKIT_FUNC void store_result_safe(
      Output<U> out, int rows, int cols, Epilogue epilogue = {}, Position<Axes> origin = {})
      thread {
    store<true>(out, rows, cols, epilogue, origin);
  }

  // This lane's sums, for i under kSums: each one's place in the tile, and its value.
  STEELKIT_CONST int kSums = 2 * TM * TN;

  STEELKIT_FUNC GridCell cell(int i) const thread {
    return {row + i / 2 / TN * Fragment::kSize, col + i / 2 % TN * Fragment::kSize + i % 2};
  }

  STEELKIT_FUNC float get(int i) thread { return holder(i).thread_elements()[i % 2]; }
  STEELKIT_FUNC void set(int i, float y) thread { holder(i).thread_elements()[i % 2] = y; }

  // In place of a store, for a tile of `rows` x `cols`. Every thread of the simdgroup must call it.
  template <typename Whole = Aligned<false, false, false>, typename Epilogue, int Axes>
  STEELKIT_FUNC void
  reduce_rows(int rows, int cols, Epilogue epilogue, Position<Axes> origin) thread {
    static_assert(Shape::kSides == 1, "a gated product takes no reducing epilogue");
    using Row = RowPart<TN * Fragment::kSize, Fragment::RowLanes, Axes>;
    const int within = uint(col) % Fragment::kSize;
    STEELKIT_UNROLL
    for (int m = 0; m < TM; ++m) {
      Row part = {};
      STEELKIT_UNROLL
      for (int i = 0; i < Row::kCount; ++i) {
        part.values[i] = get(m * Row::kCount + i);
        part.offsets[i] = within + i / 2 * Fragment::kSize + i % 2;
      }
      const GridCell start = {row + m * Fragment::kSize, col - within};
      reduce_row<Whole>(epilogue, part, origin, rows, cols, start);
    }
  }

 private:
  STEELKIT_CONST int kARow = padded<T>(Shape::BK);
  STEELKIT_CONST int kBRow = TransposeB ? 1 : padded<T>(Shape::BN);
  STEELKIT_CONST int kBCol = TransposeB ? padded<T>(Shape::BK) : 1;
  STEELKIT_CONST int kBSize = TransposeB ? Shape::BN * kBCol : Shape::BK * kBRow;
  STEELKIT_CONST int kAcross = Shape::kSides * TN;

  Fragment::Matrix sums[TM * kAcross];
  int row; // of this lane's first element, in the tile
  int col;
  int a_offset;
  int b_offset;

  STEELKIT_FUNC thread Fragment::Matrix& holder(int i) thread {
    return sums[i / 2 / TN * kAcross + i / 2 % TN];
  }

  STEELKIT_FUNC void
  step(const threadgroup T* a_tile, const threadgroup T* b_tile, float scale) thread {
    Fragment::Matrix b[kAcross];
    STEELKIT_UNROLL
    for (int n = 0; n < kAcross; ++n) {
      const int left = n % TN * Fragment::kSize;
      const threadgroup T* pair = b_tile + n / TN * kBSize + b_offset + left * kBCol;
      b[n] = Fragment::of(float(pair[0]), float(pair[kBCol]));
    }
    STEELKIT_UNROLL
    for (int m = 0; m < TM; ++m) {
      const threadgroup T* pair = a_tile + a_offset + m * Fragment::kSize * kARow;
      const auto run = *reinterpret_cast<const threadgroup Run<T, 2>*>(pair);
      const Fragment::Matrix a = Fragment::of(scale * run.at(0), scale * run.at(1));
      STEELKIT_UNROLL
      for (int n = 0; n < kAcross; ++n) {
        thread Fragment::Matrix& sum = sums[m * kAcross + n];
        metal::simdgroup_multiply_accumulate(sum, a, b[n], sum);
      }
    }
  }

  template <bool Checked, typename U, typename Epilogue, int Axes>
  STEELKIT_FUNC void
  store(Output<U> out, int rows, int cols, Epilogue epilogue, Position<Axes> origin) thread {
    STEELKIT_UNROLL
    for (int m = 0; m < TM; ++m) {
      const int r = row + m * Fragment::kSize;
      device U* line = out.at(r, col);
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * TN; ++i) {
        const int across = i / 2 * Fragment::kSize + i % 2;
        if (!Checked || (r < rows && col + across < cols)) {
          const float first = sums[m * kAcross + i / 2].thread_elements()[i % 2];
          const float last = sums[(m + 1) * kAcross - TN + i / 2].thread_elements()[i % 2];
          const Position<Axes> at = origin.moved(r, col + across);
          line[across] = U(transform<Shape::kSides>(epilogue, first, last, at));
        }
      }
    }
  }
};

} // namespace steelkit
