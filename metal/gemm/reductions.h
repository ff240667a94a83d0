// Epilogues that reduce along a row. With one of these, a main loop stores no results.
//
// A simdgroup holds only a part of each of its rows: on Metal, BN / WN columns. A reduction is any
// type with `void reduce(Row row) const`, which turns a RowPart into a few values and writes them
// wherever it likes. A later launch merges a row's parts. There are no atomics and no barriers, so
// the result is the same every time.
//
// Layout: a row's part p has the columns from p * Row::kWidth on.
// Bounds: a part may overhang the result, or lie outside it. has(i) and `records` say so, and
// `first` is always inside.
#pragma once

#include <steelkit/core/math.h>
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

// parts[row, part] = log(sum(exp(y))). A row's own is the log-sum-exp of its parts.
struct LogSumExp {
  Output<float> parts;

  template <typename Row>
  STEELKIT_FUNC void reduce(Row row) const thread {
    float peak = -3.40282347e38f; // finite, so that a part of -inf alone needs no case of its own
    STEELKIT_UNROLL
    for (int i = 0; i < Row::kCount; ++i) {
      row.values[i] = row.has(i) ? row.values[i] : as_type<float>(0xFF800000u);
      peak = STEELKIT_EXACT(fmax)(peak, row.values[i]);
    }
    peak = row.max(peak);
    float total = 0;
    STEELKIT_UNROLL
    for (int i = 0; i < Row::kCount; ++i) {
      total += metal::fast::exp2((row.values[i] - peak) * 1.44269504f);
    }
    total = row.sum(total);
    if (row.records) {
      parts.write(row.first.row, row.part(), peak + math::log(total));
    }
  }
};

// The two terms of a cross-entropy: the parts' log-sum-exps, and each row's result at its target.
// A target is clamped to [0, last], so exactly one lane has it.
struct CrossEntropy {
  LogSumExp normalizer;
  PerColumn<int> targets; // one for each row
  int last;
  device float* picked;

  template <typename Row>
  STEELKIT_FUNC void reduce(Row row) const thread {
    const int offset = lesser(greater(targets.at(row.first.row), 0), last) - row.first.col;
    normalizer.reduce(row);
    if (uint(offset) < uint(lesser(row.cols, Row::kWidth))) { // seldom, in a long row
      STEELKIT_UNROLL
      for (int i = 0; i < Row::kCount; ++i) {
        if (row.offsets[i] == offset) {
          picked[row.first.row] = row.values[i];
        }
      }
    }
  }
};

} // namespace steelkit
