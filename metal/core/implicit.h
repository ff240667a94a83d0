// Implicit: a matrix that no two strides describe, such as a convolution's patches. A Tile takes
// one in the place of either View. Its `Map` is a type of your own with one function,
//
//   View<T> block(int row, int col) const
//
// which says where element (row, col) lies:
//
//   {}                                             nowhere: it is padding, and reads as zero
//   {address}                                      there
//   {address, row_stride, col_stride, rows, cols}  there, at the corner of a strided block
//
// Where the block covers what a loop is about to read, the loop loads it as it would any View.
// Elsewhere it asks for each element in turn. So a larger block changes only the speed.
//
// Layout: the Map's.
// Bounds: the Map is asked only about elements inside rows x cols. Lanes ask about different ones.
// Those include a tile's corner, so a tile that has a span must have a row and a column.
#pragma once

#include <steelkit/core/view.h>

namespace steelkit {

template <typename T, typename Map>
struct Implicit {
  Map map;
  int rows;
  int cols;
  // The part of the Map's matrix that this is. A wiring leaves these out.
  int top = 0;
  int left = 0;
  bool is_transposed = false;

  STEELKIT_FUNC Implicit transposed() const thread {
    return {map, cols, rows, left, top, !is_transposed};
  }

  STEELKIT_FUNC Implicit transposed_if(bool swap) const thread {
    if (swap) {
      return transposed();
    }
    return *this;
  }

  // What lies below and to the right of (row, col).
  STEELKIT_FUNC Implicit from(int row, int col) const thread {
    return {map, rows - row, cols - col, top + row, left + col, is_transposed};
  }

  // The strided block at the corner. The corner must be inside the matrix.
  STEELKIT_FUNC View<T> block() const thread {
    return is_transposed ? map.block(left, top).transposed() : map.block(top, left);
  }

  // Zero past the edge.
  STEELKIT_FUNC T value(int row, int col) const thread {
    const bool inside = row < rows && col < cols;
    const device T* address = inside ? from(row, col).block().data : nullptr;
    return address ? *address : T(0.0f);
  }
};

template <bool IsWeight, typename T, typename Map>
STEELKIT_FUNC Implicit<T, Map> stored_from(Implicit<T, Map> b, int k, int col) {
  return b.from(k, col).transposed_if(IsWeight);
}

// Whether a block has the `rows` x `cols` elements from its corner on.
template <typename T>
STEELKIT_FUNC bool covers(View<T> block, int rows, int cols) {
  return block.data && rows <= block.rows && cols <= block.cols;
}

template <typename Matrix>
struct IsImplicit {
  STEELKIT_CONST bool kValue = false;
};

template <typename T, typename Map>
struct IsImplicit<Implicit<T, Map>> {
  STEELKIT_CONST bool kValue = true;
};

} // namespace steelkit
