// The general loader: the producer warpgroup fills a slab itself, for strides that TMA cannot take.
//
// `source` starts at the corner, with its rows along the slab's lines. Nothing outside its
// rows and cols is read, and that part of the slab becomes zeros.
#pragma once

#include <steelkit/hopper/slab.h>
#include <steelkit/core/view.h>

namespace steelkit::hopper {

STEELKIT_CONST int kProducerThreads = 128;

// A thread's place in a panel whose lines are dealt out in pieces of N elements.
template <typename Slab, int N>
struct Piece {
  STEELKIT_CONST int kPerLine = Slab::kWidth / N;
  STEELKIT_CONST int kLinesPerPass = kProducerThreads / kPerLine;
  STEELKIT_CONST int kPasses = Slab::kLines / kLinesPerPass;

  int line;
  int col;

  STEELKIT_FUNC Piece(uint index) : line(index / kPerLine), col(index % kPerLine * N) {}

  // The swizzle repeats every eight lines, so at most two offsets need working out.
  STEELKIT_FUNC uint offset(int pass) const {
    const int down = pass * kLinesPerPass;
    return Slab::swizzled((line + down % 8) * Slab::kLineBytes + 2 * col) +
        down / 8 * 8 * Slab::kLineBytes;
  }
};

template <int Bytes>
STEELKIT_FUNC void copy_piece(uint to, const void* from, int valid_bytes) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
                 "r"(valid_bytes)
                 : "memory");
  }
}

// One panel of contiguous rows aligned to `Bytes`. Barrier::expect_copies tracks its completion.
template <typename Slab, int Bytes, bool Checked, typename T>
STEELKIT_FUNC void copy_async(View<T> source, uint panel, int index) {
  using P = Piece<Slab, Bytes / 2>;
  const P piece(index);
  const int bytes = 2 * greater(0, lesser(Bytes / 2, source.cols - piece.col));
  const T* from = source.data + piece.line * source.row_stride + piece.col;
  _Pragma("unroll 16")
  for (int pass = 0; pass < P::kPasses; ++pass) {
    const bool inside = pass * P::kLinesPerPass < source.rows - piece.line;
    copy_piece<Bytes>(panel + piece.offset(pass), from, !Checked ? Bytes : inside ? bytes : 0);
    from += P::kLinesPerPass * source.row_stride;
  }
}

// One panel, through registers: of contiguous rows, or if Checked of any strides. The writer then
// needs fence_async_proxy.
template <typename Slab, bool Checked, typename T>
STEELKIT_FUNC void copy_elements(View<T> source, uint panel, int index) {
  using P = Piece<Slab, 2>;
  // Loads are issued a burst at a time, ahead of their stores, to cover the latency.
  constexpr int kBurst = lesser(P::kPasses, 32);
  const P piece(index);
  if (!Checked) {
    source.col_stride = 1;
  }
  STEELKIT_ROLLED
  for (int line = 0; line < Slab::kLines; line += kBurst * P::kLinesPerPass) {
    const View<T> mine = source.from(line + piece.line, piece.col);
    const int left_rows = mine.cols > 0 ? mine.rows : 0;
    const int right_rows = mine.cols > 1 ? mine.rows : 0;
    const ushort* from = reinterpret_cast<const ushort*>(mine.data);

    ushort pairs[kBurst][2];
    STEELKIT_UNROLL
    for (int pass = 0; pass < kBurst; ++pass) {
      const int down = pass * P::kLinesPerPass;
      pairs[pass][0] = !Checked || down < left_rows ? __ldg(from) : 0;
      pairs[pass][1] = !Checked || down < right_rows ? __ldg(from + mine.col_stride) : 0;
      from += P::kLinesPerPass * mine.row_stride;
    }
    STEELKIT_UNROLL
    for (int pass = 0; pass < kBurst; ++pass) {
      const uint to = panel + line * Slab::kLineBytes + piece.offset(pass);
      asm volatile("st.shared.v2.b16 [%0], {%1, %2};" ::"r"(to), "h"(pairs[pass][0]),
                   "h"(pairs[pass][1])
                   : "memory");
    }
  }
}

// `Slabs` slabs that follow each other along K. `Bytes` is the rows' alignment; 2 takes any strides.
template <typename Slab, int Slabs, int Bytes, typename T>
STEELKIT_FUNC void copy_slabs(View<T> source, uint to, int index) {
  constexpr int kPanels = Slabs * Slab::kPanels;
  constexpr int kRows = Slab::kKMajor ? Slab::kLines : Slabs * kSlabDepth;
  constexpr int kCols = Slab::kKMajor ? Slabs * kSlabDepth : Slab::kPanels * Slab::kWidth;
  const auto panel = [&](int i) {
    const int along = i / Slab::kPanels * kSlabDepth;
    return Slab::kKMajor ? source.from(0, along) : source.from(along, i % Slab::kPanels * Slab::kWidth);
  };

  if constexpr (Bytes == 16) {
    if (source.rows >= kRows && source.cols >= kCols) {
      STEELKIT_UNROLL
      for (int i = 0; i < kPanels; ++i) {
        copy_async<Slab, 16, false>(panel(i), to + i * Slab::kPanelBytes, index);
      }
      return;
    }
  }
  STEELKIT_ROLLED
  for (int i = 0; i < kPanels; ++i, to += Slab::kPanelBytes) {
    View<T> part = panel(i);
    // Otherwise the addresses of every path are hoisted out of the K loop together, and spill.
    asm volatile("" : "+r"(index), "+l"(part.row_stride));
    const bool whole = part.rows >= Slab::kLines && part.cols >= Slab::kWidth && part.col_stride == 1;
    if constexpr (Bytes == 2) {
      whole ? copy_elements<Slab, false>(part, to, index) : copy_elements<Slab, true>(part, to, index);
    } else {
      whole ? copy_async<Slab, Bytes, false>(part, to, index)
            : copy_async<Slab, Bytes, true>(part, to, index);
    }
  }
}

} // namespace steelkit::hopper
