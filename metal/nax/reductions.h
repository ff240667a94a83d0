// Hands a simdgroup's Fragments of sums to a reducing epilogue, a row at a time.
//
// Layout: a lane has a quarter of one row in every eight. Which row, which slots, and which other
// lanes share it is left to the cooperative tensors.
// Bounds: as in gemm/reductions.h.
#pragma once

#include <steelkit/gemm/reductions.h>
#include <steelkit/nax/fragments.h>

namespace steelkit {
namespace nax {

// The lanes that share a row. Each puts its value in the first eight rows of a fragment.
template <typename T>
struct TensorLanes {
  using How = mpp::tensor_ops::reduction_operation;

  static STEELKIT_FUNC float max(float x) { return reduced(x, x, How::max, -3.40282347e38f); }
  static STEELKIT_FUNC float sum(float x) { return reduced(x, 0, How::sum, 0); }

 private:
  // A lane's first slot gets `x`, and its others get `filler`.
  static STEELKIT_FUNC float reduced(float x, float filler, How how, float identity) {
    using Step = Atom<T>;
    using Left = decltype(Step::template tensor<Role::Left>());
    using Right = decltype(Step::template tensor<Role::Right>());
    auto source = Step::template tensor<Role::Sum>();
    auto results =
        Step::op().template get_row_reduction_destination_cooperative_tensor<Left, Right, float>();
    STEELKIT_UNROLL
    for (int slot = 0; slot < Sums<T, 16, 32>::kSlots; ++slot) {
      source[slot] = slot == 0 ? x : filler;
    }
    mpp::tensor_ops::reduce_rows(source, results, how, identity);

    const int row = cell_of<Layout::RowMajor>(source, 0).row;
    STEELKIT_UNROLL
    for (ushort slot = 0; slot < results.get_capacity(); ++slot) {
      if (results.is_valid_element(slot) && results.get_multidimensional_index(slot)[0] == row) {
        x = results[slot];
      }
    }
    return x;
  }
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
