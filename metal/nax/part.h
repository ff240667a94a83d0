// A simdgroup's part of a tile, in the loops that keep their sums in Fragments.
//
// Layout: simdgroup (i, j) of WM x WN owns the (i, j)th block of SM x SN sums.
// Bounds: a part may overhang its tile. Only the tile's rows and cols are written.
#pragma once

#include <steelkit/nax/blocks.h>
#include <steelkit/nax/reductions.h>

namespace steelkit {
namespace nax {

template <typename Shape, typename Whole>
struct SimdgroupPart {
  STEELKIT_CONST int SM = Shape::BM / Shape::WM;
  STEELKIT_CONST int SN = Shape::BN / Shape::WN;

  static_assert(Shape::BM % (16 * Shape::WM) == 0, "BM must be a multiple of 16 * WM");
  static_assert(Shape::BN % (32 * Shape::WN) == 0, "BN must be a multiple of 32 * WN");
  static_assert(Shape::BK % 32 == 0, "BK must be a multiple of 32");

  GridCell first;
  // What the tile has from `first` on. It may be more than the part, or less than nothing.
  int rows;
  int cols;

  template <typename Work>
  static STEELKIT_FUNC SimdgroupPart of(const thread Work& tile, Worker worker) {
    const GridCell first = {worker.simdgroup / Shape::WN * SM, worker.simdgroup % Shape::WN * SN};
    return {first, Whole::M ? SM : tile.rows - first.row, Whole::N ? SN : tile.cols - first.col};
  }

  template <typename Totals, typename Work, typename Epilogue>
  STEELKIT_FUNC void
  store(const thread Totals (&sums)[Shape::kSides], Work tile, Epilogue epilogue) const thread {
    const GridCell corner = first;
    Totals::each([&](int i, GridCell at) {
      const GridCell cell = {corner.row + at.row, corner.col + at.col};
      write_result<Whole, Shape::kSides>(
          tile, epilogue, cell, sums[0].values[i], sums[Shape::kSides - 1].values[i]);
    });
  }

  template <typename Totals, typename Work, typename Transform, typename Reduction>
  STEELKIT_FUNC void store(
      const thread Totals (&sums)[Shape::kSides], Work tile,
      ReduceRows<Transform, Reduction> epilogue) const thread {
    static_assert(Shape::kSides == 1, "a gated product takes no reducing epilogue");
    reduce_sums<Whole>(sums[0], epilogue, tile.origin, tile.rows, tile.cols, first);
  }
};

} // namespace nax
} // namespace steelkit
