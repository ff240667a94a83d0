// How the fragments loop reads an Implicit matrix: through its strided blocks where they cover a
// span of the tile, and otherwise as one more operand of the strided path.
//
// Layout: as in core/implicit.h.
// Bounds: a window must lie inside its matrix.
#pragma once

#include <steelkit/nax/blocks.h>

namespace steelkit {
namespace nax {

template <typename T, typename Map>
STEELKIT_FUNC Implicit<T, Map> window(Implicit<T, Map> view, int row, int col, int rows, int cols) {
  view = view.from(row, col);
  view.rows = rows;
  view.cols = cols;
  return view;
}

// What window() gives for a matrix.
template <typename T, typename Matrix>
using WindowOf = metal::conditional_t<IsImplicit<Matrix>::kValue, Matrix, View<T>>;

template <Layout, typename T, typename Map>
STEELKIT_FUNC Implicit<T, Map> laid_out(Implicit<T, Map> view) {
  return view;
}

// The `rows` x `cols` from (row, col) on, as a View. Clears `is_strided` if none describes them.
template <typename T, typename Matrix>
STEELKIT_FUNC View<T>
strided_window(Matrix matrix, int row, int col, int rows, int cols, thread bool& is_strided) {
  if constexpr (IsImplicit<Matrix>::kValue) {
    const View<T> block = matrix.from(row, col).block();
    is_strided = is_strided && covers(block, rows, cols);
    return window(block, 0, 0, rows, cols);
  } else {
    return window(matrix, row, col, rows, cols);
  }
}

// One span of a tile, as a tile of Views that start at its corner.
template <typename T, int Sides>
struct StridedSpan {
  Tile<T, T, 0, Sides> tile;
  bool exists;

  template <typename Work>
  static STEELKIT_FUNC StridedSpan of(Work tile, Span span) {
    const int row = tile.origin.row, col = tile.origin.col, k = span.begin, depth = span.end - k;
    StridedSpan found = {{}, true};
    found.tile.depth = {0, depth};
    found.tile.a = strided_window<T>(tile.a, row, k, tile.rows, depth, found.exists);
    STEELKIT_UNROLL
    for (int side = 0; side < Sides; ++side) {
      found.tile.b[side] = strided_window<T>(tile.b[side], k, col, depth, tile.cols, found.exists);
    }
    return found;
  }
};

} // namespace nax
} // namespace steelkit
