// Epilogues that reduce along a row. With one of these, a main loop stores no results.
//
// A simdgroup holds only a part of each of its rows: on Metal, BN / WN columns. A reduction is any
// type with `void reduce(Row row) const`, which turns a RowPart into a few values and writes them
// wherever it likes. A later launch merges a row's parts. There are no atomics and no barriers, so
// the result is the same every time.
//
// Layout: a row's part p has the columns from p * Row::kWidth on.
// Bounds: a part may overhang the result, or lie outside it. has(i) and `records` say so, and
// `first` is inside all the same.
#pragma once

#include <steelkit/core/tile.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit {

// The epilogue that hands `reduction` the results of `transform`.
template <typename Transform, typename Reduction>
struct ReduceRows {
  Transform transform;
  Reduction reduction;
};

template <typename Epilogue>
struct Reduces {
  STEELKIT_CONST bool kValue = false;
};

template <typename Transform, typename Reduction>
struct Reduces<ReduceRows<Transform, Reduction>> {
  STEELKIT_CONST bool kValue = true;
};

// On every layer, four lanes share a row.
STEELKIT_CONST int kRowLanes = 4;

// Those four, where they differ in these two bits of the lane's index.
template <int Low, int High>
struct ShuffledLanes {
  static STEELKIT_FUNC float max(float x) {
    x = STEELKIT_EXACT(fmax)(x, metal::simd_shuffle_xor(x, ushort(Low)));
    return STEELKIT_EXACT(fmax)(x, metal::simd_shuffle_xor(x, ushort(High)));
  }

  static STEELKIT_FUNC float sum(float x) {
    x += metal::simd_shuffle_xor(x, ushort(Low));
    return x + metal::simd_shuffle_xor(x, ushort(High));
  }
};

// One lane's share of `Width` adjacent results in a row.
template <int Width, typename Lanes, int Axes>
struct RowPart {
  STEELKIT_CONST int kWidth = Width;
  STEELKIT_CONST int kCount = Width / kRowLanes;

  float values[kCount];
  int offsets[kCount]; // each value's column, counted from `first`
  Position<Axes> first;
  int cols; // that the result has from `first` on
  bool records; // true in one lane, if the result has this part

  // Whether values[i] is inside the result.
  STEELKIT_FUNC bool has(int i) const thread { return offsets[i] < cols; }
  STEELKIT_FUNC Position<Axes> at(int i) const thread { return first.moved(0, offsets[i]); }
  STEELKIT_FUNC int part() const thread { return uint(first.col) / Width; }

  // Over the lanes that share the row. Every thread of the simdgroup must call these.
  STEELKIT_FUNC float max(float x) const thread { return Lanes::max(x); }
  STEELKIT_FUNC float sum(float x) const thread { return Lanes::sum(x); }
};

// How a main loop calls a reducing epilogue. It has filled in `row`'s values and offsets, for the
// part that starts at `cell` of the tile.
template <typename Whole, typename Epilogue, typename Row, int Axes>
STEELKIT_FUNC void reduce_row(
    const thread Epilogue& epilogue, thread Row& row, Position<Axes> origin, int rows, int cols,
    GridCell cell) {
  // A part that is outside takes the place of the nearest inside, and so needs no branch.
  const int down = Whole::M ? cell.row : lesser(cell.row, rows - 1);
  const int across = Whole::N ? cell.col : lesser(cell.col, cols - 1);
  const int width = Whole::N ? Row::kWidth : cols - across;
  const bool exists = down == cell.row && across == cell.col;
  row.first = origin.moved(down, across);
  row.cols = exists ? width : 0;
  row.records = exists && row.offsets[0] == 0;
  STEELKIT_UNROLL
  for (int i = 0; i < Row::kCount; ++i) {
    const int offset = Whole::N ? row.offsets[i] : lesser(row.offsets[i], width - 1);
    row.values[i] = epilogue.transform.apply(row.values[i], row.first.moved(0, offset));
  }
  epilogue.reduction.reduce(row);
}

} // namespace steelkit
