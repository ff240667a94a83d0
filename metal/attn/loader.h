// SharedTile: a threadgroup copies a block of rows of Q, K, V or dO into threadgroup memory, and
// dequantizes it on the way if need be.
//
// Layout: element (row, col) lands at values[row * kStride + col], whatever the source's strides.
// Each thread works within one row, so it needs one address.
// Bounds: rows past the source's last repeat it, and the caller must mask them.
// Every thread must take part in a load. The caller puts one barrier before it, and one after.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/gemm/loader.h>
#include <steelkit/quant/codes.h>

namespace steelkit {
namespace attn {

// The largest power of two that divides n.
STEELKIT_FUNC constexpr int power_in(int n) { return n & -n; }

template <typename T, int Rows, int Dim, int Threads>
struct SharedTile {
  STEELKIT_CONST int kStride = padded<T>(Dim);
  STEELKIT_CONST int kSize = Rows * kStride;

  static_assert(Threads % Rows == 0, "BN must divide the number of threads");

  threadgroup T* values;

  template <int N>
  STEELKIT_FUNC Run<T, N> run(int row, int col) const thread {
    return *reinterpret_cast<const threadgroup Run<T, N>*>(values + row * kStride + col);
  }

  // Loads the rows from `first` on. `index` is the thread's index in its threadgroup.
  template <typename Source>
  STEELKIT_FUNC void load(Source source, int first, uint index) const thread {
    const int row = index / kPerRow;
    load_row(locate<1>(source, first, row), row, index % kPerRow);
  }

  // Here the threads' columns rotate with the key. If they were the same in every block, the
  // compiler would keep their offsets in registers that the pages need.
  template <typename Array, int PageSize>
  STEELKIT_FUNC void load(PagedView<Array, PageSize> source, int first, uint index) const thread {
    const int row = index / kPerRow;
    const auto at = locate<1>(source, first, row);
    load_row(at, row, (index + at.row) % kPerRow);
  }

 private:
  STEELKIT_CONST int kPerRow = Threads / Rows;

  STEELKIT_FUNC void load_row(Located<View<T>> at, int row, int in_row) const thread {
    constexpr int kRun = 16 / sizeof(T);
    if (at.matrix.is_near()) {
      STEELKIT_UNROLL
      for (int begin = 0; begin < Dim; begin += kPerRow * kRun) {
        const int col = begin + in_row * kRun;
        if (begin + kPerRow * kRun <= Dim || col < Dim) {
          *reinterpret_cast<threadgroup Run<T, kRun>*>(values + row * kStride + col) =
              at.matrix.near(at.top).template run<kRun>(at.row, col);
        }
      }
      return;
    }

    STEELKIT_ROLLED
    for (int col = in_row; col < Dim; col += kPerRow) {
      values[row * kStride + col] = T(at.matrix.element(at.top + at.row, col));
    }
  }

  template <typename Format>
  STEELKIT_FUNC void load_row(Located<QuantizedView<Format>> at, int row, int in_row) const thread {
    // The longest run that lies within a group, and leaves no thread idle.
    constexpr int kRun = power_in(Format::kGroup | 32 | greater(8, power_in(Dim) / kPerRow));

    STEELKIT_STREAMING
    for (int col = in_row * kRun; col < Dim; col += kPerRow * kRun) {
      decode_run<kRun>(at.matrix, at.top, at.row, col, values + row * kStride + col);
    }
  }
};

STEELKIT_FUNC void synchronize() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

} // namespace attn
} // namespace steelkit
