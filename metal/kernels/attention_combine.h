// The second launch when keys are split: it merges each row's Partials, in a fixed order.
//
// Layout: the input is Partial's and the output is Final's, both in attn/softmax.h.
// Bounds: any number of threadgroups may run. Each row is written once.
#pragma once

#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

// A threadgroup takes a row, and each thread a column. Parts come in bursts, whose loads are all
// in flight at once. Lane j of each simdgroup weighs a burst's part j.
template <int ValueDim>
struct Combiner {
  STEELKIT_CONST int kThreads = ceil_div(ValueDim, kLanes) * kLanes;

  struct Storage {};

  // `shape` is the partials'.
  template <typename Destination>
  static STEELKIT_FUNC void run(
      const device float* partials, const constant int* shape, Destination out, Worker worker) {
    const Sizes sizes = {shape[0], shape[2], shape[2], shape[1], 0};
    const int parts = shape[3];
    const int col = lesser(worker.index(), ValueDim - 1);
    const int rows = sizes.batches * sizes.queries * sizes.heads;

    for (int i = worker.group; i < rows; i = worker.next(i)) {
      const device float* row = partials + long(i) * parts * kLength;
      Softmax softmax;
      float sum = parts <= 8 ? merged<8>(row, parts, col, worker.lane, softmax)
                             : merged<kLanes>(row, parts, col, worker.lane, softmax);
      const Quotient head = divided(i, sizes.heads), query = divided(head.whole, sizes.queries);
      const Place at = {int(query.whole), int(head.rest), int(query.rest), 0};
      sum *= out.close(sizes, at, 0, softmax, 1, worker.index() == 0);
      if (worker.index() < ValueDim) {
        out.row(sizes, at, 0)[col] = typename Destination::Element(sum);
      }
    }
  }

 private:
  STEELKIT_CONST int kLength = Partial<ValueDim>::kLength;

  // One column's sum, under the peak that `softmax` ends with.
  template <int Burst>
  static STEELKIT_FUNC float
  merged(const device float* row, int parts, int col, int lane, thread Softmax& softmax) {
    float sum = 0;
    for (int first = 0; first < parts; first += Burst, row += Burst * kLength) {
      const int count = lesser(Burst, parts - first);
      // Parts past the last repeat it, with no weight.
      const device float* found = row + lesser(lane, count - 1) * kLength + ValueDim;
      const Softmax repeated = {found[0], found[1]};
      const Softmax own = {lane < count ? repeated.peak : hidden(), repeated.total};
      float sums[Burst];
      STEELKIT_UNROLL
      for (int j = 0; j < Burst; ++j) {
        sums[j] = row[lesser(j, count - 1) * kLength + col];
      }
      sum *= softmax.lift(metal::simd_max(own.peak), 1);
      const float weight = softmax.relative(own.peak, 1);
      softmax.total += metal::simd_sum(weight * own.total);
      STEELKIT_UNROLL
      for (int j = 0; j < Burst; ++j) {
        sum += metal::simd_shuffle(weight, ushort(j)) * sums[j];
      }
    }
    return sum;
  }
};

} // namespace attn
} // namespace steelkit
