// How the nax layer partitions a tile of attention among WM x WN simdgroups. Each has one
//
//   row group    16 of the tile's rows
//   dim slice    one of WN parts of the head dim, when its registers cannot hold all of O
//
// The WN simdgroups of a row group pass fragments to each other through an Exchange.
//
// Layout: a fragment goes slot for slot to the same lane of another simdgroup, so its own layout
// does not matter. Adjacent lanes write adjacent vectors. The caller places the barriers.
// Bounds: only the caller's threadgroup storage is touched.
#pragma once

#include <steelkit/nax/blocks.h>
#include <steelkit/nax/row_reduce.h>

namespace steelkit {
namespace nax {

// A thread's coordinates in its tile.
template <typename Shape>
struct ThreadCoord {
  static_assert(Shape::BM == kFragmentRows * Shape::WM, "BM must be 16 * WM");

  int row_group;
  int dim_slice;
  int lane;

  static STEELKIT_FUNC ThreadCoord of(Worker worker) {
    const uint simdgroup = worker.simdgroup;
    return {int(simdgroup / Shape::WN), int(simdgroup % Shape::WN), worker.lane};
  }

  // The row group's first row in its tile.
  STEELKIT_FUNC int top() const thread { return row_group * kFragmentRows; }
};

// Threadgroup memory for one fragment from each simdgroup.
template <typename Fragment, typename Shape>
struct alignas(16) Exchange {
  using Element = typename Fragment::Element;
  STEELKIT_CONST int kRun = 16 / sizeof(Element);
  STEELKIT_CONST int kRuns = Fragment::kSlots / kRun;

  Run<Element, kRun> runs[Shape::WM][Shape::WN][kRuns][kLanes];

  static STEELKIT_FUNC void
  put(threadgroup Exchange& exchange, ThreadCoord<Shape> coord, const thread Fragment& frag) {
    STEELKIT_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      Run<Element, kRun> run;
      STEELKIT_UNROLL
      for (int j = 0; j < kRun; ++j) {
        run.values[j] = frag.values[i * kRun + j];
      }
      exchange.runs[coord.row_group][coord.dim_slice][i][coord.lane] = run;
    }
  }

  // What another dim slice of the same row group put.
  static STEELKIT_FUNC Fragment
  get(const threadgroup Exchange& exchange, ThreadCoord<Shape> coord, int dim_slice) {
    Fragment frag;
    STEELKIT_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const Run<Element, kRun> run = exchange.runs[coord.row_group][dim_slice][i][coord.lane];
      STEELKIT_UNROLL
      for (int j = 0; j < kRun; ++j) {
        frag.values[i * kRun + j] = run.values[j];
      }
    }
    return frag;
  }
};

// Takes the place of threadgroup memory that a kernel has no use for.
struct Empty {};

} // namespace nax
} // namespace steelkit
