// Panel: a threadgroup copies a block of keys, values or queries into threadgroup memory, and
// decodes it on the way if it is quantized. A line is one key, value or query.
//
// Layout: element (line, col) lands at values[line * kStride + col], whatever the source's strides.
// Each thread works within one line, so it needs one address.
// Bounds: lines past the source's last repeat it, and it is for the caller to give them no weight.
// Every thread must take part in a load. Barriers are the caller's: one before it, and one after.
#pragma once

#include <steelkit/gemm/loader.h>
#include <steelkit/quant/codes.h>

namespace steelkit {
namespace attn {

// The largest power of two that divides n.
STEELKIT_FUNC constexpr int power_in(int n) { return n & -n; }

template <typename T, int Lines, int Dim, int Threads>
struct Panel {
  STEELKIT_CONST int kStride = padded<T>(Dim);
  STEELKIT_CONST int kSize = Lines * kStride;

  static_assert(Threads % Lines == 0, "a block's lines must divide the threads");

  threadgroup T* values;

  template <int N>
  STEELKIT_FUNC Run<T, N> run(int line, int col) const thread {
    return *reinterpret_cast<const threadgroup Run<T, N>*>(values + line * kStride + col);
  }

  // The lines from `first` on. `index` is the thread's, in its threadgroup.
  STEELKIT_FUNC void load(View<T> source, int first, uint index) const thread {
    constexpr int kRun = 16 / sizeof(T);
    const int line = index / kPerLine;
    const int turn = index % kPerLine;

    if (source.is_near()) {
      STEELKIT_UNROLL
      for (int begin = 0; begin < Dim; begin += kPerLine * kRun) {
        const int col = begin + turn * kRun;
        if (begin + kPerLine * kRun <= Dim || col < Dim) {
          *reinterpret_cast<threadgroup Run<T, kRun>*>(values + line * kStride + col) =
              source.near(first).template run<kRun>(line, col);
        }
      }
      return;
    }

    STEELKIT_ROLLED
    for (int col = turn; col < Dim; col += kPerLine) {
      values[line * kStride + col] = T(source.element(first + line, col));
    }
  }

  template <typename Format>
  STEELKIT_FUNC void load(QuantizedView<Format> source, int first, uint index) const thread {
    // The longest run that lies within a group, and leaves no thread idle.
    constexpr int kRun = power_in(Format::kGroup | 32 | greater(8, power_in(Dim) / kPerLine));
    const int line = index / kPerLine;

    STEELKIT_STREAMING
    for (int col = index % kPerLine * kRun; col < Dim; col += kPerLine * kRun) {
      decode_run<kRun>(source, first, line, col, values + line * kStride + col);
    }
  }

 private:
  STEELKIT_CONST int kPerLine = Threads / Lines;
};

STEELKIT_FUNC void synchronize() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

} // namespace attn
} // namespace steelkit
