// QuantizedLoader: a threadgroup decodes Rows x Cols blocks of a QuantizedView into threadgroup
// memory. It has BlockLoader's layout and interface, with the stored lines as rows.
//
// Each code, scale and bias is read once: lanes pass a group along, and keep it between blocks.
// Layout: BlockLoader's.
// Bounds: load_safe's `cols` is a multiple of the group, or the whole block.
// Every thread of the threadgroup must take part in each load.
#pragma once

#include <steelkit/gemm/loader.h>
#include <steelkit/quant/codes.h>

namespace steelkit {

template <typename T, typename Format, int Rows, int Cols, int Threads, Advance Step>
struct QuantizedLoader {
  STEELKIT_CONST int kStride = padded<T>(Cols);
  STEELKIT_CONST int kSize = Rows * kStride;

  // `source` starts at the first block's corner; to step Right, at the start of a group.
  STEELKIT_FUNC QuantizedLoader(QuantizedView<Format> source, threadgroup T* tile, int index) thread
      : line(index / kRunsPerLine), offset(index % kRunsPerLine * kRun), lane(index % kLanes) {
    src = source.from(line, 0);
    dst = tile + line * kStride + offset;
  }

  STEELKIT_FUNC void load_unsafe() thread {
    load<false>(Rows, Cols);
  }

  // Elements outside the block's first `rows` x `cols` become zero.
  STEELKIT_FUNC void load_safe(int rows, int cols) thread {
    load<true>(rows, cols);
  }

  STEELKIT_FUNC void next() thread {
    if (Step == Advance::Down) {
      src = src.from(Rows, 0);
      return;
    }
    phase = (phase + 1) % kBlocksPerGroup;
    const int passed = phase == 0 ? ceil_div(Cols, Format::kGroup) : 0;
    src = {src.from(0, Cols).words, src.scales.from(0, passed), src.biases.from(0, passed)};
  }

 private:
  // A thread takes one run from every kLinesPerPass-th line. A run lies within a group.
  STEELKIT_CONST int kWithinGroup = lesser(Cols, Format::kGroup);
  STEELKIT_CONST int kRun = greater(8, lesser(Rows * Cols / Threads, lesser(kWithinGroup, 32)));
  STEELKIT_CONST int kRunsPerLine = Cols / kRun;
  STEELKIT_CONST int kLinesPerPass = Threads / kRunsPerLine;
  STEELKIT_CONST int kPasses = ceil_div(Rows, kLinesPerPass);
  STEELKIT_CONST int kBlocksPerGroup = Step == Advance::Right ? Format::kGroup / kWithinGroup : 1;

  static_assert(
      Cols % 32 == 0 && (Cols & (Cols - 1)) == 0 && (Rows & (Rows - 1)) == 0 &&
          (Threads & (Threads - 1)) == 0 && kRunsPerLine <= Threads,
      "a quantized block's sides and threads must be powers of two, with 32 or more codes a line");

  QuantizedView<Format> src;
  threadgroup T* dst;
  Group<Format> groups[kPasses] = {};
  int line;
  int offset;
  int lane;
  int phase = 0; // the block's place in its group

  template <bool Checked>
  STEELKIT_FUNC void load(int rows, int cols) thread {
    // A small block leaves some threads without a run.
    const bool has_run = kLinesPerPass <= Rows || line < Rows;
    STEELKIT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int down = pass * kLinesPerPass;
      const bool exists = has_run && (!Checked || (line + down < rows && offset < cols));
      if (phase == 0) {
        groups[pass] =
            Group<Format>::template of<kWithinGroup / kRun>(src, down, offset, exists, lane);
      }
      if (has_run) {
        *reinterpret_cast<threadgroup Run<T, kRun>*>(dst + down * kStride) =
            groups[pass].template decode<T, kRun>(src.words, down, offset, exists);
      }
    }
  }
};

} // namespace steelkit
