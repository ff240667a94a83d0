// The operands of a batched A (M x K) times B (K x N), and their division into tiles.
//
// Layout: operands have any strides, and the result is contiguous (batch, M, N).
// Bounds: a tile's rows and cols stop at the result's edge. Its index must be under tiles().
#pragma once

#include <steelkit/core/tile.h>

namespace steelkit {

// A gated product has two `Sides`: two Bs of one shape, the gate and the up projection.
// `Right` is a Tensor or a QuantizedTensor.
template <typename T, int Axes, int Sides = 1, typename Right = Tensor<T, Axes>>
struct Product {
  using Element = T;
  template <typename U>
  using TileOf = Tile<T, U, Axes, Sides, typename Right::Matrix>;
  STEELKIT_CONST int kUnit = Right::kUnit;

  Batch<Axes> batch; // of the result
  Tensor<T, Axes> a;
  Right b[Sides];

  STEELKIT_FUNC int M() const thread { return a.first.rows; }
  STEELKIT_FUNC int N() const thread { return b[0].cols(); }
  STEELKIT_FUNC int K() const thread { return a.first.cols; }

  // Treats a batch that shares one B as a single tall A, where the strides allow it. Only the
  // kernel sees strides: a reshape on the host would copy where this leaves the batch alone.
  // Every epilogue operand that varies by row must stack as well.
  STEELKIT_FUNC void stack_rows(bool operands_stack) thread {
    const bool shares_b = b[0].is_shared(batch) && b[Sides - 1].is_shared(batch);
    if (Axes > 0 && operands_stack && a.stacks(batch) && shares_b) {
      a.first.rows *= batch.count;
      batch.count = 1;
    }
  }

  template <typename Shape>
  STEELKIT_FUNC int tiles() const thread {
    return batch.count * ceil_div(M(), Shape::BM) * ceil_div(N(), Shape::BN);
  }

  // Tile `index`, over all of K, of a contiguous (batch, M, N) result.
  template <typename Shape, int Band, typename U>
  STEELKIT_FUNC TileOf<U> tile(int index, device U* result) const thread {
    const int down = ceil_div(M(), Shape::BM);
    const int across = ceil_div(N(), Shape::BN);
    const int flat = Axes > 0 ? divided(index, down * across).whole : 0;
    const GridCell cell = swizzled<Band>(index - flat * down * across, down, across);
    return tile_at<Shape>(
        {batch.index(flat), cell.row * Shape::BM, cell.col * Shape::BN, 0},
        result + long(flat) * M() * N());
  }

  // The tile whose corner is at `origin`. `matrix` is that matrix of the result.
  template <typename Shape, typename U>
  STEELKIT_FUNC TileOf<U> tile_at(Position<Axes> origin, device U* matrix) const thread {
    TileOf<U> tile = {
        {},
        {},
        origin,
        lesser(Shape::BM, M() - origin.row),
        lesser(Shape::BN, N() - origin.col),
        {0, K()},
        {matrix + long(origin.row) * N() + origin.col, N()}};
    aim(tile, origin.batch, origin.batch);
    return tile;
  }

  // Points a tile at these matrices of the operands.
  template <typename Work>
  STEELKIT_FUNC void
  aim(thread Work& tile, BatchIndex<Axes> in_a, BatchIndex<Axes> in_b) const thread {
    tile.a = a.matrix(in_a);
    STEELKIT_UNROLL
    for (int side = 0; side < Sides; ++side) {
      tile.b[side] = b[side].matrix(in_b);
    }
  }
};

} // namespace steelkit
