// Batches of matrices, built from the shapes and strides that MLX hands to a kernel.
//
// Axes are counted from the last one, as in broadcasting. `Axes` is the number of batch axes that
// a kernel is compiled for: an array may have fewer, and any further ones are ignored.
//
// Layout: a Tensor is its first matrix's View, and a stride for each batch axis.
// Bounds: indices are not checked. Sizes and counts must fit an int; offsets are 64-bit.
#pragma once

#include <steelkit/core/view.h>

namespace steelkit {

// An array's shape or strides. It has at least one axis.
template <typename Int>
struct PerAxis {
  const constant Int* values;
  int ndim;

  STEELKIT_FUNC Int from_last(int axis, Int missing) const thread {
#ifdef __CUDACC__
    return axis < ndim ? values[ndim - 1 - axis] : missing; // a predicated load
#else
    const Int value = values[greater(ndim - 1 - axis, 0)]; // read first, to save a branch
    return axis < ndim ? value : missing;
#endif
  }
};

using Extents = PerAxis<int>;
using Strides = PerAxis<int64_t>;

// Which matrix of a batch: a coordinate per axis, innermost first.
template <int Axes>
struct BatchIndex {
  int coordinates[Axes ? Axes : 1];
};

// Where a value of the result stands.
template <int Axes>
struct Position {
  BatchIndex<Axes> batch;
  int row;
  int col;
  int choice; // the B that a gather picked, or -1 if an index was out of range

  STEELKIT_FUNC Position placed(int new_row, int new_col) const thread {
    return {batch, new_row, new_col, choice};
  }

  STEELKIT_FUNC Position moved(int rows, int cols) const thread {
    return placed(row + rows, col + cols);
  }
};

template <int Axes>
struct Batch {
  int extents[Axes ? Axes : 1];
  int count;

  // The batch axes of an array of matrices.
  static STEELKIT_FUNC Batch of(Extents shape) {
    Batch batch = {{1}, 1};
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      batch.extents[axis] = shape.from_last(axis + 2, 1);
      batch.count *= batch.extents[axis];
    }
    return batch;
  }

  STEELKIT_FUNC BatchIndex<Axes> index(int flat) const thread {
    BatchIndex<Axes> index = {};
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      const Quotient split = divided(flat, extents[axis]);
      index.coordinates[axis] = split.rest;
      flat = split.whole;
    }
    return index;
  }
};

template <typename T, int Axes>
struct Tensor {
  using Matrix = View<T>;
  STEELKIT_CONST int kUnit = 1; // as a B, it can be cut at any multiple of this along K

  View<T> first;
  long batch_strides[Axes ? Axes : 1];

  static STEELKIT_FUNC Tensor
  of(const device T* data, Strides strides, Batch<Axes> batch, int rows, int cols) {
    Tensor tensor = {{data, strides.from_last(1, 0), strides.from_last(0, 0), rows, cols}, {}};
    STEELKIT_UNROLL
    for (int axis = Axes - 1; axis >= 0; --axis) {
      tensor.batch_strides[axis] = batch.extents[axis] > 1 ? strides.from_last(axis + 2, 0) : 0;
      // A lone row's stride is arbitrary. Make it the step to the next matrix, so that they stack.
      if (rows == 1 && batch.extents[axis] > 1) {
        tensor.first.row_stride = tensor.batch_strides[axis];
      }
    }
    return tensor;
  }

  // An array of matrices as MLX describes it. With `Transpose` it is stored (..., cols, rows).
  template <bool Transpose = false>
  static STEELKIT_FUNC Tensor of(const device T* data, Extents shape, Strides strides) {
    const int rows = shape.from_last(1, 1);
    Tensor tensor = of(data, strides, Batch<Axes>::of(shape), rows, shape.from_last(0, 1));
    tensor.first = tensor.first.transposed_if(Transpose);
    return tensor;
  }

  // A contiguous (batch, rows, cols), which needs no strides bound.
  static STEELKIT_FUNC Tensor packed(const device T* data, Batch<Axes> batch, int rows, int cols) {
    Tensor tensor = {{data, cols, 1, rows, cols}, {}};
    long step = long(rows) * cols;
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      tensor.batch_strides[axis] = step;
      step *= batch.extents[axis];
    }
    return tensor;
  }

  STEELKIT_FUNC int cols() const thread {
    return first.cols;
  }

  STEELKIT_FUNC View<T> matrix(BatchIndex<Axes> index) const thread {
    View<T> view = first;
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      view.data += index.coordinates[axis] * batch_strides[axis];
    }
    return view;
  }

  STEELKIT_FUNC T get(Position<Axes> at) const thread {
    return *matrix(at.batch).at(at.row, at.col);
  }

  // Whether matrix i starts i * step elements after the first.
  STEELKIT_FUNC bool is_spaced_by(long step, Batch<Axes> batch) const thread {
    bool even = true;
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      even = even && (batch.extents[axis] == 1 || batch_strides[axis] == step);
      step *= batch.extents[axis];
    }
    return even;
  }

  // Whether the whole batch is one matrix, broadcast.
  STEELKIT_FUNC bool is_shared(Batch<Axes> batch) const thread {
    return is_spaced_by(0, batch);
  }

  // Whether every matrix starts a multiple of `step` elements after the first.
  STEELKIT_FUNC bool steps_forward_by(int step) const thread {
    bool all = true;
    STEELKIT_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      all = all && batch_strides[axis] >= 0 && batch_strides[axis] % step == 0;
    }
    return all;
  }

  // Whether the whole batch reads as one tall matrix.
  STEELKIT_FUNC bool stacks(Batch<Axes> batch) const thread {
    return is_spaced_by(first.rows * first.row_stride, batch);
  }
};

} // namespace steelkit
