// Burst: a lane's share of a few adjacent lines, read from device memory into its registers, with
// all the loads in flight at once. `Sharers` adjacent lanes cover a line, each with one run.
//
// Layout: a run is adjacent columns of one line, whatever the source's strides.
// Bounds: lines past the source's last are not read, nor columns past Dim. Both are zeros.
// Every lane of the simdgroup must take part.
#pragma once

#include <steelkit/quant/codes.h>

namespace steelkit {
namespace attn {

// A lane's columns.
template <int Dim, int Sharers>
struct Share {
  STEELKIT_CONST int kRun = 8 * ceil_div(Dim, 8 * Sharers);

  static_assert(kRun <= 16 && Dim % kRun == 0, "a line must be whole runs of 8 or 16 columns");

  static STEELKIT_FUNC int first(uint lane) { return lane % Sharers * kRun; }
  static STEELKIT_FUNC bool exists(uint lane) { return Sharers * kRun == Dim || first(lane) < Dim; }
};

template <typename Matrix, int Lines, int Dim, int Sharers>
struct Burst;

template <typename T, int Lines, int Dim, int Sharers>
struct Burst<View<T>, Lines, Dim, Sharers> {
  using Own = Share<Dim, Sharers>;
  STEELKIT_CONST int kRun = Own::kRun;

  Run<T, kRun> runs[Lines];

  static STEELKIT_FUNC Burst of(View<T> source, int first, int lane) {
    Burst burst = {};
    if (!Own::exists(lane)) {
      return burst;
    }
    if (source.col_stride == 1 && first + Lines <= source.rows) {
      STEELKIT_UNROLL
      for (int line = 0; line < Lines; ++line) {
        burst.runs[line] = source.template run<kRun>(first + line, Own::first(lane));
      }
      return burst;
    }

    // A rolled loop cannot index registers, so each element is shifted in from the right.
    STEELKIT_ROLLED
    for (int col = Own::first(lane); col < Own::first(lane) + kRun; ++col) {
      STEELKIT_UNROLL
      for (int line = 0; line < Lines; ++line) {
        STEELKIT_UNROLL
        for (int i = 1; i < kRun; ++i) {
          burst.runs[line].values[i - 1] = burst.runs[line].values[i];
        }
        const Run<T, 1> next = source.template run_or_zeros<1>(first + line, col);
        burst.runs[line].values[kRun - 1] = next.values[0];
      }
    }
    return burst;
  }

  // Both indices must be constants.
  STEELKIT_FUNC float at(int line, int i) const thread { return float(runs[line].values[i]); }
};

// Codes stay packed until they are used. A run lies within a group.
template <typename Format, int Lines, int Dim, int Sharers>
struct Burst<QuantizedView<Format>, Lines, Dim, Sharers> {
  using Own = Share<Dim, Sharers>;
  STEELKIT_CONST int kRun = Own::kRun;

  Codes<Format::kBits, kRun> codes[Lines];
  Group<Format> groups[Lines];

  static STEELKIT_FUNC Burst of(QuantizedView<Format> source, int first, int lane) {
    const int lines = Own::exists(lane) ? source.words.rows - first : 0;
    Burst burst = {};
    STEELKIT_UNROLL
    for (int line = 0; line < Lines; ++line) {
      if (line < lines) {
        burst.codes[line] = burst.codes[line].of(source.words, first + line, Own::first(lane));
      }
    }
    STEELKIT_UNROLL
    for (int line = 0; line < Lines; ++line) {
      burst.groups[line] = Group<Format>::template of<lesser(Sharers, Format::kGroup / kRun)>(
          source, first + line, Own::first(lane), line < lines, lane);
    }
    return burst;
  }

  STEELKIT_FUNC float at(int line, int i) const thread {
    return groups[line].weight(codes[line][i]);
  }
};

} // namespace attn
} // namespace steelkit
