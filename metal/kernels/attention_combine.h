// The second launch when keys are split. It merges each row's splits s, in a fixed order:
//
//   m = max m_s,  l = sum exp(m_s - m) l_s,  O = sum exp(m_s - m) O_s / l
//
// Layout: the input is PartialOutput's and the output is FinalOutput's, both in attn/softmax.h.
// Bounds: any number of threadgroups may run. Each row is written once.
#pragma once

#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

// A threadgroup takes a row, and each thread a column. It reads `Unroll` splits at a time, with all
// their loads in flight at once. Lane j of each simdgroup finds the rescale factor of the jth.
template <int ValueDim>
struct Combiner {
  STEELKIT_CONST int kThreads = ceil_div(ValueDim, kLanes) * kLanes;

  struct Storage {};

  template <typename Splits, typename Destination>
  static STEELKIT_FUNC void
  run(const device float* partials, Sizes sizes, Splits all, Destination out, Worker worker) {
    const int col = lesser(worker.index(), ValueDim - 1);
    const int rows = sizes.batches * sizes.queries * sizes.heads;

    for (int i = worker.group; i < rows; i = worker.next(i)) {
      const int splits = all.count(sizes, i);
      const device float* row = partials + all.first(sizes, i) * kLength;
      Softmax softmax;
      float sum = splits <= 8 ? combine<8>(row, splits, col, worker.lane, softmax)
                              : combine<kLanes>(row, splits, col, worker.lane, softmax);
      const Quotient head = divided(i, sizes.heads), query = divided(head.whole, sizes.queries);
      const Indices at = {int(query.whole), int(head.rest), int(query.rest), 0};
      sum *= out.finalize(sizes, at, 0, softmax, 1, worker.index() == 0);
      if (worker.index() < ValueDim) {
        out.row(sizes, at, 0)[col] = typename Destination::Element(sum);
      }
    }
  }

 private:
  STEELKIT_CONST int kLength = PartialOutput<ValueDim>::kLength;

  // Returns one column of O, not yet divided by l, and leaves m and l in `softmax`.
  template <int Unroll>
  static STEELKIT_FUNC float
  combine(const device float* row, int splits, int col, int lane, thread Softmax& softmax) {
    float sum = 0;
    for (int first = 0; first < splits; first += Unroll, row += Unroll * kLength) {
      const int count = lesser(Unroll, splits - first);
      // Splits past the last repeat it, with a rescale factor of zero.
      const device float* found = row + lesser(lane, count - 1) * kLength + ValueDim;
      const Softmax repeated = {found[0], found[1]};
      const Softmax own = {lane < count ? repeated.row_max : neg_inf(), repeated.row_sum};
      float o[Unroll];
      STEELKIT_UNROLL
      for (int j = 0; j < Unroll; ++j) {
        o[j] = row[lesser(j, count - 1) * kLength + col];
      }
      sum *= softmax.update_max(metal::simd_max(own.row_max), 1);
      const float rescale = softmax.shifted_exp(own.row_max, 1);
      softmax.row_sum += metal::simd_sum(rescale * own.row_sum);
      STEELKIT_UNROLL
      for (int j = 0; j < Unroll; ++j) {
        sum += metal::simd_shuffle(rescale, ushort(j)) * o[j];
      }
    }
    return sum;
  }
};

} // namespace attn
} // namespace steelkit
