// Where the elements of attention's operands come from: device memory, or a quantized matrix that
// the threadgroup decodes. A line is one key, value or query. Both kinds have
//   from(line)           the lines from that one on, of which there must be some
//   each_panel(visit)    calls visit(begin, end, read) for ranges that cover the Columns
// and read(line, col) is an element of the first 32 lines, for `col` in that range.
//
// Layout: any strides.
// Bounds: nothing outside the matrix is read. A column past the last is zero. A line past the last
// is finite if the others are, and it is for the caller to give it no weight.
#pragma once

#include <steelkit/gemm/loader.h>
#include <steelkit/nax/attn/rows.h>
#include <steelkit/quant/codes.h>

namespace steelkit {
namespace nax {

// A simdgroup's slice of Dim columns, when `Ways` of them take equal multiples of Unit.
template <int Dim, int Unit, int Ways = 1>
struct Columns {
  STEELKIT_CONST int kCount = ceil_div(Dim, Unit * Ways) * Unit;
  STEELKIT_CONST bool kExact = kCount * Ways == Dim;

  int first;

  static STEELKIT_FUNC Columns of(int way) { return {Ways == 1 ? 0 : way * kCount}; }

  // Dims come in eights, so adjacent slots share one test and can still merge into a vector.
  STEELKIT_FUNC bool has(int col) const thread {
    return kExact || (col & -8) < Dim - first;
  }
};

// `Near` promises that the view is. A loop tests that once, and has a copy for each answer.
template <typename T, typename Columns_, bool Near>
struct DeviceLines {
  using Columns = Columns_;

  View<T> view;
  Columns columns;
  int top = 0;

  STEELKIT_FUNC DeviceLines from(int line) const thread {
    return {view, columns, line};
  }

  // Lines past the last repeat it, which spares the edge a path of its own.
  template <typename Visit>
  STEELKIT_FUNC void each_panel(Visit visit) const thread {
    const View<T> all = view;
    const NearView<T> lines = view.near(top);
    const Columns own = columns;
    const int first = top;
    visit(0, Columns::kCount, [&](int line, int col) {
      if (!own.has(col)) {
        return T(0);
      }
      return Near ? lines.data[lines.offset(line) + own.first + col]
                  : T(all.element(first + line, own.first + col));
    });
  }
};

// Room for 32 decoded lines of Width columns.
template <typename T, int Width>
struct alignas(16) Panel {
  STEELKIT_CONST int kWidth = Width;
  STEELKIT_CONST int kStride = padded<T>(Width);

  T values[kPieceLines * kStride];
};

// The `Threads` that want the same columns decode them once, into their Panel. Every thread of the
// threadgroup must call each_panel.
template <typename T, typename Columns_, typename Format, typename Room, int Threads>
struct DecodedLines {
  using Columns = Columns_;

  QuantizedView<Format> stored;
  Columns columns;
  threadgroup Room* panel;
  int index; // among those threads

  STEELKIT_FUNC DecodedLines from(int line) const thread {
    return {stored.from(line, 0), columns, panel, index};
  }

  template <typename Visit>
  STEELKIT_FUNC void each_panel(Visit visit) const thread {
    const threadgroup T* values = panel->values;
    STEELKIT_UNROLL
    for (int begin = 0; begin < Columns::kCount; begin += kWidth) {
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      decode(begin);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      visit(begin, lesser(begin + kWidth, Columns::kCount), [&](int line, int col) {
        return values[line * Room::kStride + col - begin];
      });
    }
  }

 private:
  STEELKIT_CONST int kWidth = lesser(Room::kWidth, Columns::kCount);
  STEELKIT_CONST int kRun = 16; // the smallest group
  STEELKIT_CONST int kRunsPerLine = kWidth / kRun;

  STEELKIT_FUNC void decode(int begin) const thread {
    STEELKIT_ROLLED
    for (uint run = index; run < kPieceLines * kRunsPerLine; run += Threads) {
      const int line = run / kRunsPerLine;
      const int offset = run % kRunsPerLine * kRun;
      const int col = begin + offset;
      threadgroup T* target = panel->values + line * Room::kStride + offset;
      if (col < Columns::kCount && columns.has(col)) {
        decode_run<kRun>(stored, 0, line, columns.first + col, target);
      } else {
        *reinterpret_cast<threadgroup Run<T, kRun>*>(target) = Run<T, kRun>{};
      }
    }
  }
};

} // namespace nax
} // namespace steelkit
