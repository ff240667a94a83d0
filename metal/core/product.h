// The operands of a batched A (M x K) times B (K x N), and their division into tiles.
#pragma once

#include <steelkit/core/tile.h>

namespace steelkit {

template <typename T, int Axes>
struct Product {
  using Element = T;
  template <typename U>
  using TileOf = Tile<T, U, Axes>;

  Batch<Axes> batch;
  Tensor<T, Axes> a;
  Tensor<T, Axes> b;

  // A gives the batch shape. B is stored (..., K, N), or (..., N, K) like a layer's weight.
  template <bool TransposeB>
  static STEELKIT_FUNC Product of(
      const device T* a, Extents a_extents, Strides a_steps,
      const device T* b, Extents b_extents, Strides b_steps) {
    const Batch<Axes> batch = Batch<Axes>::of(a_extents);
    const int m = a_extents.from_last(1, 1);
    const int k = a_extents.from_last(0, 1);
    const int b_rows = b_extents.from_last(1, 1);
    const int b_cols = b_extents.from_last(0, 1);
    Product product = {
        batch,
        Tensor<T, Axes>::of(a, a_steps, batch, m, k),
        Tensor<T, Axes>::of(b, b_steps, batch, b_rows, b_cols)};
    product.b.first = product.b.first.transposed_if(TransposeB);
    return product;
  }

  STEELKIT_FUNC int M() const thread { return a.first.rows; }
  STEELKIT_FUNC int N() const thread { return b.first.cols; }
  STEELKIT_FUNC int K() const thread { return a.first.cols; }

  // Treats a batch that shares one B as a single tall A, where the strides allow it. Only the
  // kernel sees strides: a reshape on the host would copy where this leaves the batch alone.
  // Every epilogue operand that varies by row must stack as well.
  STEELKIT_FUNC void stack_rows(bool operands_stack) thread {
    if (Axes > 0 && operands_stack && a.stacks(batch) && b.is_spaced_by(0, batch)) {
      a.first.rows *= batch.count;
      batch.count = 1;
    }
  }

  template <typename Shape>
  STEELKIT_FUNC int tiles_per_matrix() const thread {
    return ceil_div(M(), Shape::BM) * ceil_div(N(), Shape::BN);
  }

  // Tile `index`, over all of K, of a contiguous (batch, M, N) result.
  template <typename Shape, int Band, typename U>
  STEELKIT_FUNC TileOf<U> tile(int index, device U* result) const thread {
    const uint per_matrix = tiles_per_matrix<Shape>();
    const int flat = Axes > 0 ? uint(index) / per_matrix : 0;
    const GridCell cell = swizzled<Band>(
        index - flat * per_matrix, ceil_div(M(), Shape::BM), ceil_div(N(), Shape::BN));
    const Position<Axes> origin = {batch.index(flat), cell.row * Shape::BM, cell.col * Shape::BN};
    return {
        a.matrix(origin.batch),
        b.matrix(origin.batch),
        origin,
        lesser(Shape::BM, M() - origin.row),
        lesser(Shape::BN, N() - origin.col),
        {0, K()},
        {result + (long(flat) * M() + origin.row) * N() + origin.col, N()}};
  }
};

} // namespace steelkit
