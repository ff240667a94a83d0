// The sorted gather wiring: each row of A goes with the B, or expert, that its index picks, and the
// indices are in order. So an expert's rows are adjacent, and tiles follow their ranges. The host
// never learns those: tile_table.h writes them on the device, and the grid is an upper bound.
//
// Layout: A's rows are evenly spaced, and the result is contiguous (M, N).
// Bounds: any indices are safe. One that names no expert leaves Position::choice at -1.
#pragma once

#include <steelkit/core/product.h>
#include <steelkit/kernels/tile_table.h>

namespace steelkit {

template <typename Operands, typename U, typename Shape, int Band>
struct SortedGather {
  using Work = typename Operands::template TileOf<U>;
  STEELKIT_CONST bool kScaled = false;

  Operands product; // A is one matrix, and the batch is B's
  device U* result; // contiguous (M, N)
  const device RowRange* ranges;
  int range_count;

  // `product` has a batch of single rows. `table` is TileTable's, for this BM.
  template <int Axes>
  static STEELKIT_FUNC SortedGather
  of(Operands product, device U* result, Batch<Axes> experts, const device int* table) {
    product.a.first.rows = product.batch.count;
    product.batch = experts;
    return {product, result, reinterpret_cast<const device RowRange*>(table + 1), table[0]};
  }

  STEELKIT_FUNC int count() const thread {
    return range_count * ceil_div(product.N(), Shape::BN);
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    const GridCell cell = swizzled<Band>(index, range_count, ceil_div(product.N(), Shape::BN));
    const device RowRange& range = ranges[cell.row];
    const int expert = range.expert;
    Work tile =
        product.template tile_at<Shape>({{}, range.first, cell.col * Shape::BN, expert}, result);
    product.aim(tile, {}, product.batch.index(greater(expert, 0)));
    tile.rows = range.rows;
    tile.depth.end = expert < 0 ? 0 : tile.depth.end;
    return tile;
  }

  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    return tile.depth.from(last.end);
  }
};

// Each expert ends in a short tile.
template <typename Operands, typename U, typename Shape, int Band>
struct HasShortTiles<SortedGather<Operands, U, Shape, Band>> {
  STEELKIT_CONST bool kValue = true;
};

} // namespace steelkit
