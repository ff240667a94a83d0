// How the main loops walk a tile's operands: one branch on their layouts, then K block by block.
//
// Layout: each operand is row-major, column-major or Strided.
// Bounds: a window must lie inside its view. write_result() tests its cell, unless the tile is
// whole.
#pragma once

#include <steelkit/core/tile.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit {
namespace nax {

// Strides that no other path takes.
using Strided = Layouts<Layout::Any, Layout::Any>;

// `view` with its contiguous axis, if it has one, along the rows.
template <Layout Expected, typename T>
STEELKIT_FUNC View<T> lines_of(View<T> view) {
  return view.transposed_if(view.template is_column_major<Expected>());
}

// Calls body(Layouts<A, B>()) with the way that `a` and `b` lie. Only a Layout::Any in `Expected`
// compiles both ways.
template <typename Expected, typename T, typename Matrix, typename Body>
STEELKIT_FUNC void with_layouts(View<T> a, Matrix b, Body body) {
  if constexpr (Expected::A == Layout::Any) {
    if (a.template is_column_major<Layout::Any>()) {
      with_layouts<Layouts<Layout::ColumnMajor, Expected::B>>(a, b, body);
    } else {
      with_layouts<Layouts<Layout::RowMajor, Expected::B>>(a, b, body);
    }
  } else if constexpr (Expected::B == Layout::Any) {
    if (b.template is_column_major<Layout::Any>()) {
      with_layouts<Layouts<Expected::A, Layout::ColumnMajor>>(a, b, body);
    } else {
      with_layouts<Layouts<Expected::A, Layout::RowMajor>>(a, b, body);
    }
  } else {
    body(Expected());
  }
}

// The `rows` x `cols` of `view` from (row, col) on. The pointer moves in 64 bits.
template <typename T>
STEELKIT_FUNC View<T> window(View<T> view, int row, int col, int rows, int cols) {
  return {view.at(row, col), view.row_stride, view.col_stride, rows, cols};
}

// `view`, with the unit stride that L promises spelled out for the compiler.
template <Layout L, typename T>
STEELKIT_FUNC View<T> laid_out(View<T> view) {
  view.row_stride = L == Layout::ColumnMajor ? 1 : view.row_stride;
  view.col_stride = L == Layout::RowMajor ? 1 : view.col_stride;
  return view;
}

// For simdgroups that share nothing but the cache: this keeps them on the same part of it.
STEELKIT_FUNC void keep_in_step() { metal::threadgroup_barrier(metal::mem_flags::mem_none); }

// Calls body(k, depth) for blocks of at most BK steps that cover `span`.
template <int BK, typename Body>
STEELKIT_FUNC void each_block(Span span, Body body) {
  STEELKIT_ROLLED
  for (int k = span.begin; k < span.end; k += BK) {
    keep_in_step();
    body(k, lesser(span.end - k, BK));
  }
}

// Writes the sums at `cell` of the tile through the epilogue, if the result has such a place.
template <typename Whole, int Sides, typename Work, typename Epilogue>
STEELKIT_FUNC void
write_result(Work tile, Epilogue epilogue, GridCell cell, float first, float last) {
  if ((Whole::M || cell.row < tile.rows) && (Whole::N || cell.col < tile.cols)) {
    const auto at = tile.origin.moved(cell.row, cell.col);
    tile.out.write(cell.row, cell.col, transform<Sides>(epilogue, first, last, at));
  }
}

} // namespace nax
} // namespace steelkit
