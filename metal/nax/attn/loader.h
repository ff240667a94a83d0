// The loaders for the rows of Q, K, V and dO. Two read device memory directly, from a matrix or
// from pages, and the third dequantizes into threadgroup memory. All have
//   from(row)            a loader that starts at that row, which must exist
//   each_chunk(visit)    calls visit(begin, end, read) for ranges of columns that cover the slice
// read(row, col) is an element of the first 32 rows, for `col` in that range.
//
// Layout: any strides.
// Bounds: nothing outside the matrix is read. A column past the last is zero. A row past the last
// is finite if the others are, and the caller must mask it.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/gemm/loader.h>
#include <steelkit/nax/row_reduce.h>
#include <steelkit/quant/codes.h>

namespace steelkit {
namespace nax {

// A simdgroup's slice of the Dim columns. There are `Slices` equal ones, each a multiple of Unit.
template <int Dim, int Unit, int Slices = 1>
struct DimSlice {
  STEELKIT_CONST int kCount = ceil_div(Dim, Unit * Slices) * Unit;
  STEELKIT_CONST bool kExact = kCount * Slices == Dim;

  int first;

  static STEELKIT_FUNC DimSlice of(int dim_slice) { return {Slices == 1 ? 0 : dim_slice * kCount}; }

  // Dims are multiples of 8, so adjacent slots share one test and can still load as a vector.
  STEELKIT_FUNC bool has(int col) const thread {
    return kExact || (col & -8) < Dim - first;
  }
};

// `Near` promises that view.is_near(). A loop tests that once, and is compiled for both answers.
template <typename T, typename Slice, bool Near>
struct DeviceLoader {
  View<T> view;
  Slice slice;
  int top = 0;

  STEELKIT_FUNC DeviceLoader from(int row) const thread {
    return {view, slice, row};
  }

  // Rows past the last repeat it, so the edge needs no path of its own.
  template <typename Visit>
  STEELKIT_FUNC void each_chunk(Visit visit) const thread {
    const View<T> all = view;
    const NearView<T> rows = view.near(top);
    const Slice own = slice;
    const int first = top;
    visit(0, Slice::kCount, [&](int row, int col) {
      if (!own.has(col)) {
        return T(0);
      }
      return Near ? rows.data[rows.offset(row) + own.first + col]
                  : T(all.element(first + row, own.first + col));
    });
  }
};

// A block lies in one page, or else each half of it does. `Near` is as above.
template <typename T, typename Slice, bool Near, int PageSize>
struct PageLoader {
  attn::PagedView<attn::Heads<T>, PageSize> pages;
  Slice slice;

  STEELKIT_FUNC PageLoader from(int row) const thread { return {pages.from(row, 0), slice}; }

  template <typename Visit>
  STEELKIT_FUNC void each_chunk(Visit visit) const thread {
    const auto all = pages;
    const int step = all.pool.first.row_stride;
    const Part first = part(0), second = part(kPartRows % kFragmentCols);
    const Slice own = slice;
    visit(0, Slice::kCount, [&](int row, int col) {
      if (!own.has(col)) {
        return T(0);
      }
      if constexpr (Near) {
        const Part rows = row < kPartRows ? first : second;
        const int offset = lesser(greater(row % kPartRows * step, rows.least), rows.most);
        return rows.data[offset + own.first + col];
      } else {
        const auto at = attn::locate<1>(all, 0, row);
        return *at.matrix.at(at.row, own.first + col);
      }
    });
  }

 private:
  STEELKIT_CONST int kPartRows = attn::aligned_run(PageSize, kFragmentCols);

  // Rows of one page. The sequence's own have offsets from `least` to `most`.
  struct Part {
    const device T* data;
    int least;
    int most;
  };

  // A part past the sequence's last repeats it. Both clamps are the same for all of its blocks.
  STEELKIT_FUNC Part part(int row) const thread {
    const uint last = pages.end - 1, last_part = last / kPartRows * kPartRows;
    const uint key = lesser(pages.top + row, last_part);
    const View<T> page = pages.template page_of<Near>(key);
    const int step = page.row_stride;
    return {
        page.data + int(key / kPartRows % (PageSize / kPartRows)) * kPartRows * step,
        int(key) < pages.begin ? int(uint(pages.begin) % kPartRows) * step : 0,
        key == last_part ? int(last % kPartRows) * step : 0x7FFFFFFF};
  }
};

// Threadgroup memory for 32 dequantized rows of Width columns.
template <typename T, int Width>
struct alignas(16) SharedTile {
  STEELKIT_CONST int kWidth = Width;
  STEELKIT_CONST int kStride = padded<T>(Width);

  T values[kFragmentCols * kStride];
};

// The `Threads` threads of a dim slice dequantize its columns once, into their SharedTile. Every
// thread of the threadgroup must call each_chunk().
template <typename T, typename Slice, typename Source, typename Shared, int Threads>
struct DequantizingLoader {
  Source stored; // a QuantizedView, or pages of them
  Slice slice;
  threadgroup Shared* shared;
  int index; // among those threads

  STEELKIT_FUNC DequantizingLoader from(int row) const thread {
    return {stored.from(row, 0), slice, shared, index};
  }

  template <typename Visit>
  STEELKIT_FUNC void each_chunk(Visit visit) const thread {
    const threadgroup T* values = shared->values;
    STEELKIT_UNROLL
    for (int begin = 0; begin < Slice::kCount; begin += kWidth) {
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      dequantize(begin);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      visit(begin, lesser(begin + kWidth, Slice::kCount), [&](int row, int col) {
        return values[row * Shared::kStride + col - begin];
      });
    }
  }

 private:
  STEELKIT_CONST int kWidth = lesser(Shared::kWidth, Slice::kCount);
  STEELKIT_CONST int kRun = 16; // the smallest group
  STEELKIT_CONST int kRunsPerRow = kWidth / kRun;

  STEELKIT_FUNC void dequantize(int begin) const thread {
    STEELKIT_ROLLED
    for (uint run = index; run < kFragmentCols * kRunsPerRow; run += Threads) {
      const int row = run / kRunsPerRow;
      const int offset = run % kRunsPerRow * kRun;
      const int col = begin + offset;
      threadgroup T* target = shared->values + row * Shared::kStride + offset;
      if (col < Slice::kCount && slice.has(col)) {
        const auto at = attn::locate<1>(stored, 0, row);
        decode_run<kRun>(at.matrix, at.top, at.row, slice.first + col, target);
      } else {
        *reinterpret_cast<threadgroup Run<T, kRun>*>(target) = Run<T, kRun>{};
      }
    }
  }
};

} // namespace nax
} // namespace steelkit
