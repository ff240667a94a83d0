// The launch before attention's gradients: each query's Statistics, from the forward pass's own
// and delta = dO . O, less the log-sum-exp's cotangent.
//
// Layout: the result and its cotangent are (batch, head, query, ValueDim), the forward statistics
// (batch, head, query, 2) and the log-sum-exp's cotangent the same with 1, all with any strides.
// Bounds: any number of threadgroups may run. Each query is written once.
#pragma once

#include <steelkit/kernels/attention_backward.h>

namespace steelkit {
namespace attn {

// A threadgroup takes a strip of a head's queries, and kAcross lanes share each.
template <typename T, int ValueDim>
struct Recorder {
  STEELKIT_CONST int kThreads = 256;
  STEELKIT_CONST int kAcross = 8;
  STEELKIT_CONST int kRows = kThreads / kAcross;

  struct Storage {};

  Sizes sizes;
  Heads<T> result;
  Heads<T> cotangent;
  Heads<float> statistics;
  Heads<float> of_lse;

  STEELKIT_FUNC void run(device float* recorded, Worker worker) const thread {
    const int strips = ceil_div(sizes.queries, kRows);
    for (int i = worker.group; i < sizes.batches * sizes.heads * strips; i = worker.next(i)) {
      const int matrix = i / strips;
      const int row = i % strips * kRows + worker.index() / kAcross;
      const Place at = {
          matrix / sizes.heads, matrix % sizes.heads, lesser(row, sizes.queries - 1), 0};
      const float dot = dot_product(at, worker.lane % kAcross);
      if (row == at.query && worker.lane % kAcross == 0) {
        const View<float> forward = head_of(statistics, at.batch, at.head);
        const float log_total = *forward.at(row, 1);
        const long index = long(matrix) * sizes.queries + row;
        reinterpret_cast<device Statistics*>(recorded)[index] = Statistics{
            *forward.at(row, 0),
            log_total == hidden() ? -hidden() : log_total * kLog2E,
            dot - *head_of(of_lse, at.batch, at.head).at(row, 0),
            0};
      }
    }
  }

  // Every lane of the simdgroup calls it.
  STEELKIT_FUNC float dot_product(Place at, int member) const thread {
    float sum = 0;
    STEELKIT_STREAMING
    for (int col = 8 * member; col < ValueDim; col += 8 * kAcross) {
      const Run<T, 8> x = head_of(result, at.batch, at.head).template gathered<8>(at.query, col);
      const Run<T, 8> y = head_of(cotangent, at.batch, at.head).template gathered<8>(at.query, col);
      STEELKIT_UNROLL
      for (int j = 0; j < 8; ++j) {
        sum += float(x.values[j]) * float(y.values[j]);
      }
    }
    STEELKIT_UNROLL
    for (ushort distance = 1; distance < kAcross; distance *= 2) {
      sum += metal::simd_shuffle_xor(sum, distance);
    }
    return sum;
  }
};

} // namespace attn
} // namespace steelkit
