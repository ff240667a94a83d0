// The split-K wiring, for results too small to fill the chip: K is cut into parts, and each part's
// sums go to its own float32 plane. Run it with TransformNone; reduce.h adds the planes up and
// applies the real epilogue.
//
// Layout: the partials are contiguous (parts, batch, M, N).
// Bounds: every plane is written whole, with zeros if its part is empty.
#pragma once

#include <steelkit/kernels/fused.h>

namespace steelkit {

template <typename Operands, typename Shape, int Band>
struct SplitK {
  using Plane = Fused<Operands, float, Shape, Band>;
  using Work = typename Plane::Work;
  STEELKIT_CONST bool kScaled = false;

  static_assert(Shape::kSides == 1, "a gated product keeps both sums in registers, unsplit");

  Operands product;
  device float* partials; // contiguous (parts, batch, M, N)
  int parts;

  STEELKIT_FUNC int count() const thread {
    return parts * plane(0).count();
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    const uint per_plane = plane(0).count();
    const int part = uint(index) / per_plane;
    Work tile = plane(part).tile(uint(index) % per_plane);
    tile.depth = {cut(part), lesser(cut(part + 1), product.K())};
    return tile;
  }

  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    return tile.depth.from(last.end);
  }

  STEELKIT_FUNC Plane plane(int part) const thread {
    return {product, partials + long(part) * product.batch.count * product.M() * product.N()};
  }

  // Where a part begins. Parts are whole BK blocks, or groups of codes, and differ by at most one.
  STEELKIT_FUNC int cut(int part) const thread {
    constexpr int kUnit = greater(Shape::BK, Operands::kUnit);
    const int blocks = ceil_div(product.K(), kUnit);
    return (part * (blocks / parts) + lesser(part, blocks % parts)) * kUnit;
  }
};

} // namespace steelkit
