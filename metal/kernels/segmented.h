// The segmented wiring: one A and one B, and a matrix of the result for each range of K. Ranges may
// overlap. They are clamped to K, and an empty or reversed one sums to zero.
//
// Layout: segments are (..., 1, 2) with any strides, and the result is contiguous (batch, M, N).
// Bounds: any limits are safe.
#pragma once

#include <steelkit/core/product.h>

namespace steelkit {

template <typename Operands, typename U, typename Shape, int Band, typename Segments>
struct Segmented {
  using Work = typename Operands::template TileOf<U>;
  STEELKIT_CONST bool kScaled = false;

  Operands product; // its batch is the segments'
  device U* result; // contiguous (batch, M, N)
  Segments segments; // a Tensor of 1 x 2 matrices: begin, end

  STEELKIT_FUNC int count() const thread {
    return product.template tiles<Shape>();
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    Work tile = product.template tile<Shape, Band>(index, result);
    tile.depth = {greater(0, limit(tile, 0)), limit(tile, 1)};
    return tile;
  }

  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    return tile.depth.from(last.end);
  }

  STEELKIT_FUNC int limit(const thread Work& tile, int which) const thread {
    return clamped(segments.get(tile.origin.placed(0, which)), product.K());
  }
};

} // namespace steelkit
