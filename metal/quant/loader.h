// QuantizedLoader: a threadgroup decodes Rows x Cols blocks of a QuantizedView into threadgroup
// memory. It has BlockLoader's layout and interface, with the stored lines as rows.
//
// Layout: BlockLoader's.
// Bounds: load_unsafe reads the whole block; load_safe reads only the given corner of it.
#pragma once

#include <steelkit/gemm/loader.h>
#include <steelkit/quant/codes.h>

namespace steelkit {

// `Fast` promises that takes() holds. Without it, each weight is read by itself.
template <typename T, typename Format, int Rows, int Cols, int Threads, Advance Step, bool Fast>
struct QuantizedLoader {
  STEELKIT_CONST int kStride = padded<T>(Cols);
  STEELKIT_CONST int kSize = Rows * kStride;

  static STEELKIT_FUNC bool takes(QuantizedView<Format> source) { return source.is_near(); }

  // `source` starts at the first block's corner, which is the start of a group or within one.
  STEELKIT_FUNC QuantizedLoader(QuantizedView<Format> source, threadgroup T* tile, int index) thread
      : source(source), line(uint(index) / kRunsPerLine), offset(uint(index) % kRunsPerLine * kRun),
        first(offset) {
    dst = tile + line * kStride + offset;
  }

  STEELKIT_FUNC void load_unsafe() const thread {
    load<false>(Rows, Cols);
  }

  // Elements outside the block's first `rows` x `cols` become zero. `cols` ends between runs.
  STEELKIT_FUNC void load_safe(int rows, int cols) const thread {
    load<true>(rows, cols);
  }

  STEELKIT_FUNC void next() thread {
    if (Step == Advance::Down) {
      source = source.from(Rows, 0);
    } else {
      first += Cols;
    }
  }

 private:
  // A thread takes one run from every kLinesPerPass-th line. A run lies within a group.
  STEELKIT_CONST int kWithinGroup = lesser(Cols, Format::kGroup);
  STEELKIT_CONST int kRun = greater(8, lesser(Rows * Cols / Threads, lesser(kWithinGroup, 32)));
  STEELKIT_CONST int kRunsPerLine = Cols / kRun;
  STEELKIT_CONST int kLinesPerPass = Threads / kRunsPerLine;

  static_assert(
      Cols % 32 == 0 && (Cols & (Cols - 1)) == 0 && (Rows & (Rows - 1)) == 0 &&
          (Threads & (Threads - 1)) == 0 && kRunsPerLine <= Threads,
      "a quantized block's sides and threads must be powers of two, with 32 or more codes a line");

  QuantizedView<Format> source; // from the block's first line on
  threadgroup T* dst;
  int line; // of this thread's first run, in the block
  int offset;
  int first; // that run's first code, in its line

  template <bool Checked>
  STEELKIT_FUNC void load(int rows, int cols) const thread {
    // A small block leaves some threads without a run.
    if (kLinesPerPass > Rows && line >= Rows) {
      return;
    }
    if (Fast) {
      STEELKIT_UNROLL
      for (int down = 0; down < Rows; down += kLinesPerPass) {
        Run<T, kRun> weights = {};
        if (!Checked || (line + down < rows && offset < cols)) {
          const auto lines = source.near(0).template unclamped_if<true>();
          weights = lines.template run<kRun>(line + down, first).template decoded<T>();
        }
        *reinterpret_cast<threadgroup Run<T, kRun>*>(dst + down * kStride) = weights;
      }
      return;
    }
    STEELKIT_ROLLED
    for (uint element = 0; element < ceil_div(Rows, kLinesPerPass) * kRun; ++element) {
      const int down = element / kRun * kLinesPerPass, i = element % kRun;
      const bool inside = line + down < rows && offset < cols;
      dst[down * kStride + i] = T(inside ? source.element(line + down, first + i) : 0);
    }
  }
};

} // namespace steelkit
