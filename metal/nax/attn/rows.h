// A simdgroup's piece of the scores, 16 rows by 32 lines, and the values that go with its rows.
//
// Layout: a lane has slots in two rows, one from each half of the piece. Which rows, which slots,
// and which other lanes share them is left to the cooperative tensors.
// Bounds: no memory is touched.
#pragma once

#include <steelkit/nax/fragments.h>

namespace steelkit {
namespace nax {

STEELKIT_CONST int kPieceRows = 16;
STEELKIT_CONST int kPieceLines = 32;

template <typename T>
using Scores = Sums<T, kPieceRows, kPieceLines>;

// One U for each of this lane's rows.
template <typename U>
struct PerRow {
  U halves[2];

  STEELKIT_FUNC thread U& of(int row) thread {
    return row < kPieceRows / 2 ? halves[0] : halves[1];
  }
};

// Calls visit(row) for both of this lane's rows.
template <typename T, typename Visit>
STEELKIT_FUNC void each_row(Visit visit) {
  PerRow<int> rows = {};
  Scores<T>::each([&](int, GridCell at) { rows.of(at.row) = at.row % (kPieceRows / 2); });
  visit(rows.halves[0]);
  visit(rows.halves[1] + kPieceRows / 2);
}

// Over each whole row. Every thread of the simdgroup must call these.
template <typename T>
STEELKIT_FUNC PerRow<float> reduced(
    const thread Scores<T>& scores, mpp::tensor_ops::reduction_operation how, float identity) {
  using Left = decltype(Atom<T>::template tensor<Role::Left>());
  using Right = decltype(Atom<T>::template tensor<Role::Right>());
  auto source = Atom<T>::template tensor<Role::Sum>();
  auto results =
      Atom<T>::op().template get_row_reduction_destination_cooperative_tensor<Left, Right, float>();
  scores.lend(0, 0, source);
  mpp::tensor_ops::reduce_rows(source, results, how, identity);

  PerRow<float> found = {};
  STEELKIT_UNROLL
  for (ushort slot = 0; slot < results.get_capacity(); ++slot) {
    if (results.is_valid_element(slot)) {
      found.of(results.get_multidimensional_index(slot)[0]) = results[slot];
    }
  }
  return found;
}

template <typename T>
STEELKIT_FUNC PerRow<float> row_maxima(const thread Scores<T>& scores, float floor) {
  return reduced<T>(scores, mpp::tensor_ops::reduction_operation::max, floor);
}

// Of the `parts` that the lanes of a row have.
template <typename T>
STEELKIT_FUNC PerRow<float> row_totals(PerRow<float> parts) {
  Scores<T> spread;
  spread.fill([&](int row, int) {
    const float part = parts.of(row);
    parts.of(row) = 0; // so that only one slot has it
    return part;
  });
  return reduced<T>(spread, mpp::tensor_ops::reduction_operation::sum, 0);
}

} // namespace nax
} // namespace steelkit
