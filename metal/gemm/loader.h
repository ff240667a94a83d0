// BlockLoader: a threadgroup copies Rows x Cols blocks of a View into threadgroup memory.
//
// Layout: block element (r, c) lands at tile[r * kStride + c], whatever the source's strides.
// Bounds: load_unsafe reads the whole block; load_safe reads only the given corner of it.
// Barriers are the caller's: one before a load if the tile is still being read, and one after.
#pragma once

#include <steelkit/core/view.h>

namespace steelkit {

// Rows are padded by 16 bytes, so that a fragment's eight rows fall in different banks.
template <typename T>
STEELKIT_FUNC constexpr int padded(int cols) {
  return cols + 16 / int(sizeof(T));
}

// Deals `Lines` contiguous lines of `Length` elements out to the threads, in runs of up to 16
// bytes. Neighbouring threads get neighbouring runs; a thread's later runs lie further down.
template <typename T, int Lines, int Length, int Threads>
struct Slice {
  STEELKIT_CONST int kShare = Lines * Length / Threads;
  STEELKIT_CONST int kRun = greater(1, lesser(lesser(kShare, Length), 16 / int(sizeof(T))));
  STEELKIT_CONST int kRunsPerLine = Length / kRun;
  STEELKIT_CONST int kLinesPerPass = greater(1, Threads / kRunsPerLine);
  STEELKIT_CONST int kPasses = Lines / kLinesPerPass;
  STEELKIT_CONST bool kCovers =
      Length % kRun == 0 && Threads % kRunsPerLine == 0 && Lines % kLinesPerPass == 0;

  static STEELKIT_FUNC int line(int index) { return index / kRunsPerLine; }
  static STEELKIT_FUNC int offset(int index) { return index % kRunsPerLine * kRun; }
};

// The way that next() moves through the source.
enum class Advance { Right, Down };

// `Source` is the layout to vectorize for; Layout::Any compiles both and picks by the strides.
// Other strides go through one small rolled loop, unless `Fast` promises that takes() holds.
template <
    typename T, int Rows, int Cols, int Threads, Advance Step, Layout Source = Layout::RowMajor,
    bool Fast = false>
struct BlockLoader {
  STEELKIT_CONST int kStride = padded<T>(Cols);
  STEELKIT_CONST int kSize = Rows * kStride;

  // Whether the source has a contiguous axis that the loader is fast for.
  static STEELKIT_FUNC bool takes(View<T> source) {
    return source.transposed_if(source.template is_column_major<Source>()).col_stride == 1;
  }

  // `source` starts at the first block's corner; `index` is the thread's, in its threadgroup.
  STEELKIT_FUNC BlockLoader(View<T> source, threadgroup T* tile, int index) thread {
    // takes() saw more of the matrix, so its extents, such as a last lone row, must not decide.
    by_columns = Fast && Source == Layout::Any ? source.col_stride != 1
                                               : source.template is_column_major<Source>();
    View<T> lines = source.transposed_if(by_columns);
    lines.col_stride = Fast ? 1 : lines.col_stride;
    source = lines.transposed_if(by_columns);
    line = by_columns ? ByColumns::line(index) : ByRows::line(index);
    offset = by_columns ? ByColumns::offset(index) : ByRows::offset(index);
    line_stride = lines.row_stride;
    element_stride = lines.col_stride;
    block_stride = Step == Advance::Right ? Cols * source.col_stride : Rows * source.row_stride;
    src = lines.at(line, offset);
    dst = tile + (by_columns ? offset * kStride + line : line * kStride + offset);
  }

  STEELKIT_FUNC void load_unsafe() const thread {
    load<false>(Rows, Cols);
  }

  // Elements outside the block's first `rows` x `cols` become zero.
  STEELKIT_FUNC void load_safe(int rows, int cols) const thread {
    load<true>(rows, cols);
  }

  STEELKIT_FUNC void next() thread {
    src += block_stride;
  }

 private:
  using ByRows = Slice<T, Rows, Cols, Threads>;
  using ByColumns = Slice<T, Cols, Rows, Threads>;

  static_assert(
      (Source == Layout::ColumnMajor || ByRows::kCovers) &&
          (Source == Layout::RowMajor || ByColumns::kCovers),
      "the block does not divide evenly among the threads: use powers of two, with at least "
      "one element for each thread");

  const device T* src;
  threadgroup T* dst;
  long line_stride;
  long element_stride;
  long block_stride;
  int line;
  int offset;
  bool by_columns;

  template <bool Checked>
  STEELKIT_FUNC void load(int rows, int cols) const thread {
    if (Source == Layout::ColumnMajor || (Source == Layout::Any && by_columns)) {
      copy<ByColumns, 1, kStride, Checked>(cols - line, rows - offset);
    } else {
      copy<ByRows, kStride, 1, Checked>(rows - line, cols - offset);
    }
  }

  // `lines` and `length` are what is valid from this thread's first element on. In the tile, lines
  // are LineStep apart and a run's elements RunStep.
  template <typename S, int LineStep, int RunStep, bool Checked>
  STEELKIT_FUNC void copy(int lines, int length) const thread {
    using Vector = Run<T, S::kRun>;

    if (element_stride == 1 && (!Checked || length >= S::kRun)) {
      STEELKIT_UNROLL
      for (int pass = 0; pass < S::kPasses; ++pass) {
        const int down = pass * S::kLinesPerPass;
        Vector run = {};
        if (!Checked || down < lines) {
          run = *reinterpret_cast<const device Vector*>(src + down * line_stride);
        }
        if (RunStep == 1) {
          *reinterpret_cast<threadgroup Vector*>(dst + down * LineStep) = run;
        } else {
          STEELKIT_UNROLL
          for (int i = 0; i < S::kRun; ++i) {
            dst[down * LineStep + i * RunStep] = run.values[i];
          }
        }
      }
      return;
    }

    STEELKIT_ROLLED
    for (int element = 0; element < S::kPasses * S::kRun; ++element) {
      const int down = element / S::kRun * S::kLinesPerPass;
      const int i = element % S::kRun;
      T value = T(0);
      if (!Checked || (down < lines && i < length)) {
        value = src[down * line_stride + i * element_stride];
      }
      dst[down * LineStep + i * RunStep] = value;
    }
  }
};

// How a main loop stages B. quant/mainloop.h has the alternative.
struct Dense {
  template <typename T, int Rows, int Cols, int Threads, Advance Step, Layout Source, bool Fast>
  using Loader = BlockLoader<T, Rows, Cols, Threads, Step, Source, Fast>;
};

} // namespace steelkit
