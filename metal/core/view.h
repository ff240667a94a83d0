// Matrices in device memory. Strides count elements and may be zero or negative. A matrix that no
// two strides describe is an Implicit, in core/implicit.h, which is made of these Views.
//
// Layout: a View has any strides, and needs only its elements' alignment. An Output is row-major.
// Bounds: the caller keeps to the extents, unless a function says what lies past the last row.
#pragma once

#include <steelkit/core/platform.h>

namespace steelkit {

// The layout that a kernel is compiled to be fast for. Every layout gives the right result.
enum class Layout { RowMajor, ColumnMajor, Any };

// N adjacent elements, moved by one vector access.
template <typename T, int N>
struct alignas(STEELKIT_RUN_ALIGNMENT(T, N)) Run {
  T values[N];

  STEELKIT_FUNC float at(int i) const thread { return float(values[i]); }
};

// Up to 256 contiguous rows that lie close together, so that 32 bits reach any element. An Apple
// GPU adds such an offset within the load itself, where a 64-bit one costs a multiply and an add.
// Rows past the last repeat it: a clamped load needs no branch, so all can be in flight at once.
template <typename T>
struct NearView {
  const device T* data;
  int row_stride;
  int last_offset;

  STEELKIT_FUNC int offset(int row) const thread {
    return lesser(row * row_stride, last_offset);
  }

  // With `AllExist`, a promise that no row past the last is asked for.
  template <bool AllExist>
  STEELKIT_FUNC NearView unclamped_if() const thread {
    return {data, row_stride, AllExist ? 0x7FFFFFFF : last_offset};
  }

  template <int N>
  STEELKIT_FUNC Run<T, N> run(int row, int col) const thread {
    return *reinterpret_cast<const device Run<T, N>*>(data + (offset(row) + col));
  }
};

// Element (r, c) is data[r * row_stride + c * col_stride], for r < rows and c < cols.
template <typename T>
struct View {
  const device T* data;
  long row_stride;
  long col_stride;
  int rows;
  int cols;

  STEELKIT_FUNC const device T* at(int row, int col) const thread {
    return data + row * row_stride + col * col_stride;
  }

  STEELKIT_FUNC View transposed() const thread {
    return {data, col_stride, row_stride, cols, rows};
  }

  STEELKIT_FUNC View transposed_if(bool swap) const thread {
    return {
        data,
        swap ? col_stride : row_stride,
        swap ? row_stride : col_stride,
        swap ? cols : rows,
        swap ? rows : cols};
  }

  // What lies below and to the right of (row, col).
  STEELKIT_FUNC View from(int row, int col) const thread {
    return {at(row, col), row_stride, col_stride, rows - row, cols - col};
  }

  // Whether every row is contiguous and starts on a multiple of `bytes`.
  STEELKIT_FUNC bool has_aligned_rows(int bytes) const thread {
    const ulong starts = reinterpret_cast<ulong>(data) | ulong(row_stride) * sizeof(T);
    return col_stride == 1 && (starts & ulong(bytes - 1)) == 0;
  }

  // Whether a Run<T, N> can be read at every Nth column.
  template <int N>
  STEELKIT_FUNC bool has_runs() const thread {
    constexpr int kBytes = STEELKIT_RUN_ALIGNMENT(T, N);
    return kBytes == sizeof(T) ? col_stride == 1 : has_aligned_rows(kBytes);
  }

  // Whether near() can describe it. The stride of an axis of length 1 does not matter.
  STEELKIT_FUNC bool is_near() const thread {
    constexpr uint kReach = 1 << 21;
    const bool rows_are_near = rows == 1 || ulong(row_stride) < kReach;
    return rows_are_near && uint(cols) < kReach && (cols == 1 || col_stride == 1);
  }

  // The rows from `row` on, of which there must be some.
  STEELKIT_FUNC NearView<T> near(int row) const thread {
    const int step = rows == 1 ? 0 : int(row_stride);
    return {data + long(row) * step, step, lesser(rows - 1 - row, 255) * step};
  }

  // From any strides. A row past the last repeats it.
  STEELKIT_FUNC float element(int row, int col) const thread {
    return float(*at(lesser(row, rows - 1), col));
  }

  // N > 1 needs has_runs<N>().
  template <int N>
  STEELKIT_FUNC Run<T, N> run(int row, int col) const thread {
    const device T* start = N == 1 ? at(row, col) : data + row * row_stride + col;
    return *reinterpret_cast<const device Run<T, N>*>(start);
  }

  // From any strides.
  template <int N>
  STEELKIT_FUNC Run<T, N> gathered(int row, int col) const thread {
    if (has_runs<N>()) {
      return run<N>(row, col);
    }
    Run<T, N> found;
    STEELKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      found.values[i] = *at(row, col + i);
    }
    return found;
  }

  // Whether a kernel compiled for `L` should walk down the columns. The stride of an axis of
  // length 1 says nothing about the layout.
  template <Layout L>
  STEELKIT_FUNC bool is_column_major() const thread {
    if (L != Layout::Any) {
      return L == Layout::ColumnMajor;
    }
    return row_stride == 1 && rows > 1 && (col_stride != 1 || cols == 1);
  }
};

// B from (k, col) on, in the orientation that it is stored in: a weight is (N, K).
template <bool IsWeight, typename T>
STEELKIT_FUNC View<T> stored_from(View<T> b, int k, int col) {
  return b.from(k, col).transposed_if(IsWeight);
}

// A row-major destination.
template <typename U>
struct Output {
  device U* data;
  long row_stride;

  STEELKIT_FUNC device U* at(int row, int col) const thread {
    return data + row * row_stride + col;
  }

  STEELKIT_FUNC void write(int row, int col, float value) const thread {
    *at(row, col) = U(value);
  }
};

} // namespace steelkit
