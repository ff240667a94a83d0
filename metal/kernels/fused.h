// The fused wiring: each tile adds up all of K and is written once, through the epilogue.
//
// Layout: the result is contiguous (batch, M, N), and tiles are in swizzled() order.
// Bounds: tiles cover the result once, and stop at its edges.
#pragma once

#include <steelkit/core/product.h>

namespace steelkit {

template <typename Operands, typename U, typename Shape, int Band>
struct Fused {
  using Work = typename Operands::template TileOf<U>;
  STEELKIT_CONST bool kScaled = false;

  Operands product;
  device U* result; // contiguous (batch, M, N)

  STEELKIT_FUNC int count() const thread {
    return product.template tiles<Shape>();
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    return product.template tile<Shape, Band>(index, result);
  }

  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    return tile.depth.from(last.end);
  }
};

} // namespace steelkit
