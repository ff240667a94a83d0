// Reductions along the rows of one 16 x 32 fragment of sums, and the values that go with its rows.
//
// Layout: a lane has slots in two rows, one from each half of the fragment. Which rows, which
// slots, and which other lanes share them is left to the cooperative tensors.
// Bounds: no memory is touched.
#pragma once

#include <steelkit/nax/fragments.h>

namespace steelkit {
namespace nax {

STEELKIT_CONST int kFragmentRows = 16;
STEELKIT_CONST int kFragmentCols = 32;

template <typename T>
using SumFragment = Sums<T, kFragmentRows, kFragmentCols>;

// One U for each of this lane's rows.
template <typename U>
struct RowPair {
  U halves[2];

  STEELKIT_FUNC thread U& of(int row) thread {
    return row < kFragmentRows / 2 ? halves[0] : halves[1];
  }
};

// Calls visit(row) for both of this lane's rows.
template <typename T, typename Visit>
STEELKIT_FUNC void each_row(Visit visit) {
  RowPair<int> rows = {};
  SumFragment<T>::each([&](int, GridCell at) { rows.of(at.row) = at.row % (kFragmentRows / 2); });
  visit(rows.halves[0]);
  visit(rows.halves[1] + kFragmentRows / 2);
}

// Reduces each row of the fragment. Every thread of the simdgroup must call these.
template <typename T>
STEELKIT_FUNC RowPair<float> row_reduce(
    const thread SumFragment<T>& sums, mpp::tensor_ops::reduction_operation how, float identity) {
  using Left = decltype(Atom<T>::template tensor<Role::Left>());
  using Right = decltype(Atom<T>::template tensor<Role::Right>());
  auto source = Atom<T>::template tensor<Role::Sum>();
  auto results =
      Atom<T>::op().template get_row_reduction_destination_cooperative_tensor<Left, Right, float>();
  sums.copy_to(0, 0, source);
  mpp::tensor_ops::reduce_rows(source, results, how, identity);

  RowPair<float> found = {};
  STEELKIT_UNROLL
  for (ushort slot = 0; slot < results.get_capacity(); ++slot) {
    if (results.is_valid_element(slot)) {
      found.of(results.get_multidimensional_index(slot)[0]) = results[slot];
    }
  }
  return found;
}

template <typename T>
STEELKIT_FUNC RowPair<float> row_reduce_max(const thread SumFragment<T>& sums, float floor) {
  return row_reduce<T>(sums, mpp::tensor_ops::reduction_operation::max, floor);
}

// Adds up the `partials` of the lanes that share a row.
template <typename T>
STEELKIT_FUNC RowPair<float> row_reduce_sum(RowPair<float> partials) {
  SumFragment<T> spread;
  spread.fill([&](int row, int) {
    const float partial = partials.of(row);
    partials.of(row) = 0; // so that only one slot has it
    return partial;
  });
  return row_reduce<T>(spread, mpp::tensor_ops::reduction_operation::sum, 0);
}

} // namespace nax
} // namespace steelkit
