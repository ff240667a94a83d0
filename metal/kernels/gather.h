// The gather wiring: each matrix of the result is the product of an A and a B that indices pick
// from their batches. An index outside its batch reads nothing, and leaves Position::choice at -1.
//
// Layout: indices have the result's batch axes, and the result is contiguous (batch, M, N).
// Bounds: any index is safe.
#pragma once

#include <steelkit/core/product.h>

namespace steelkit {

// An operand that has the result's own batch axes.
struct InOrder {
  template <int Axes>
  STEELKIT_FUNC int choose(Position<Axes>) const thread {
    return 0;
  }

  template <int Axes>
  STEELKIT_FUNC BatchIndex<Axes> locate(Position<Axes> at, int) const thread {
    return at.batch;
  }
};

// One index for each matrix of the result, into the operand's flattened batch.
template <typename Index, int Axes>
struct Indexed {
  Tensor<Index, Axes> indices;
  Batch<Axes> choices;

  STEELKIT_FUNC int choose(Position<Axes> at) const thread {
    const int choice = clamped(*indices.matrix(at.batch).data, choices.count);
    return choice < choices.count ? choice : -1;
  }

  STEELKIT_FUNC BatchIndex<Axes> locate(Position<Axes>, int choice) const thread {
    return choices.index(greater(choice, 0));
  }
};

template <typename Operands, typename U, typename Shape, int Band, typename Left, typename Right>
struct Gather {
  using Work = typename Operands::template TileOf<U>;
  STEELKIT_CONST bool kScaled = false;

  Operands product; // its batch is the result's
  device U* result; // contiguous (batch, M, N)
  Left left;
  Right right;

  STEELKIT_FUNC int count() const thread {
    return product.template tiles<Shape>();
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    Work tile = product.template tile<Shape, Band>(index, result);
    const int a = left.choose(tile.origin);
    const int b = right.choose(tile.origin);
    product.aim(tile, left.locate(tile.origin, a), right.locate(tile.origin, b));
    tile.origin.choice = a < 0 ? -1 : b;
    tile.depth.end = tile.origin.choice < 0 ? 0 : tile.depth.end;
    return tile;
  }

  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    return tile.depth.from(last.end);
  }
};

} // namespace steelkit
