// Hands a simdgroup's Fragments of sums to a reducing epilogue, a row at a time.
//
// Layout: a lane has a quarter of one row in every eight. Which row, which slots, and which other
// lanes share it is left to the cooperative tensors.
// Bounds: as in gemm/reductions.h.
#pragma once

#include <steelkit/gemm/reductions.h>
#include <steelkit/nax/row_reduce.h>

namespace steelkit {
namespace nax {

// The lanes that share a row, as those of a fragment's upper half.
template <typename T>
struct TensorLanes {
  static STEELKIT_FUNC float max(float x) {
    SumFragment<T> all;
    all.fill([&](int, int) { return x; });
    return row_reduce_max<T>(all, neg_inf()).halves[0];
  }

  static STEELKIT_FUNC float sum(float x) { return row_reduce_sum<T>({{x, 0}}).halves[0]; }
};

// The sums start at `corner` of the tile. Every thread of the simdgroup must call it.
template <typename Whole, typename Step, int Rows, int Cols, typename Epilogue, int Axes>
STEELKIT_FUNC void reduce_sums(
    const thread Fragments<Step, Role::Sum, Rows, Cols>& sums, Epilogue epilogue,
    Position<Axes> origin, int rows, int cols, GridCell corner) {
  using Row = RowPart<Cols, TensorLanes<typename Step::Element>, Axes>;
  STEELKIT_UNROLL
  for (int band = 0; band < Rows / 8; ++band) {
    Row row = {};
    int count = 0, down = 0;
    // The compiler knows the layout, so these tests and indices are constants.
    sums.each([&](int i, GridCell at) {
      if (uint(at.row) / 8 == uint(band) && count < Row::kCount) {
        row.values[count] = sums.values[i];
        row.offsets[count++] = at.col;
        down = at.row;
      }
    });
    reduce_row<Whole>(epilogue, row, origin, rows, cols, {corner.row + down, corner.col});
  }
}

} // namespace nax
} // namespace steelkit
