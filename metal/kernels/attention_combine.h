// The second launch when keys are split: it merges each row's Partials, in a fixed order.
#pragma once

#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

// A threadgroup takes a row, and each thread a column. Parts come in bursts, whose loads are all
// in flight at once.
template <int ValueDim>
struct Combiner {
  STEELKIT_CONST int kThreads = ceil_div(ValueDim, kLanes) * kLanes;

  struct Storage {};

  // `shape` is the partials'.
  template <typename Destination>
  static STEELKIT_FUNC void run(
      const device float* partials, const constant int* shape, Destination out, Worker worker) {
    constexpr int kLength = Partial<ValueDim>::kLength;
    const Sizes sizes = {shape[0], shape[2], shape[2], shape[1], 0};
    const int parts = shape[3];
    const int col = lesser(worker.index(), ValueDim - 1);
    const int rows = sizes.batches * sizes.queries * sizes.heads;

    for (int i = worker.group; i < rows; i += worker.groups) {
      const device float* row = partials + long(i) * parts * kLength;
      Softmax softmax;
      float sum = 0;
      for (int first = 0; first < parts; first += kBurst, row += kBurst * kLength) {
        float sums[kBurst];
        Softmax each[kBurst];
        float peak = kLowest;
        STEELKIT_UNROLL
        for (int j = 0; j < kBurst; ++j) {
          const bool exists = first + j < parts;
          const device float* part = row + (exists ? j * kLength : 0);
          sums[j] = part[col];
          each[j] = {exists ? part[ValueDim] : hidden(), part[ValueDim + 1]};
          peak = STEELKIT_EXACT(fmax)(peak, each[j].peak);
        }
        sum *= softmax.lift(peak, 1);
        STEELKIT_UNROLL
        for (int j = 0; j < kBurst; ++j) {
          const float weight = softmax.relative(each[j].peak, 1);
          softmax.total += weight * each[j].total;
          sum += weight * sums[j];
        }
      }
      const int query = i / sizes.heads;
      const Place at = {query / sizes.queries, i % sizes.heads, query % sizes.queries, 0};
      sum *= out.close(sizes, at, 0, softmax, 1, worker.index() == 0);
      if (worker.index() < ValueDim) {
        out.row(sizes, at, 0)[col] = typename Destination::Element(sum);
      }
    }
  }

 private:
  STEELKIT_CONST int kBurst = 16;
};

} // namespace attn
} // namespace steelkit
