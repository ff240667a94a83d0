// The launch before attention's backward pass. It writes each query's RowStats: the forward pass's
// log-sum-exp, and delta = dO . O - d lse. With `Packs` it also writes a contiguous copy of dO, for
// a loop that is slow on some strides.
//
// Layout: O and dO are (batch, head, query, ValueDim), the log-sum-exp is (batch, head, query, 2)
// as in FinalOutput, and d lse is (batch, head, query, 1). All may have any strides.
// Bounds: any number of threadgroups may run. Each query is written once.
#pragma once

#include <steelkit/kernels/attention_backward.h>

namespace steelkit {
namespace attn {

// A threadgroup takes kRows queries of one head, with a group of kGroupLanes lanes for each.
template <typename T, int ValueDim, bool Packs = false>
struct BackwardPreprocess {
  STEELKIT_CONST int kThreads = 256;
  STEELKIT_CONST int kGroupLanes = 8;
  STEELKIT_CONST int kRows = kThreads / kGroupLanes;

  struct Storage {};

  Sizes sizes;
  Heads<T> out;
  Heads<T> d_out;
  Heads<float> lse;
  Heads<float> d_lse;
  device T* packed;

  STEELKIT_FUNC void run(device float* stats, Worker worker) const thread {
    const int row_blocks = ceil_div(sizes.queries, kRows);
    for (int i = worker.group; i < sizes.batches * sizes.heads * row_blocks; i = worker.next(i)) {
      const int matrix = i / row_blocks;
      const int row = i % row_blocks * kRows + worker.index() / kGroupLanes;
      const Indices at = {
          matrix / sizes.heads, matrix % sizes.heads, lesser(row, sizes.queries - 1), 0};
      const float dot = dot_product(at, row, worker.lane % kGroupLanes);
      if (row == at.query && worker.lane % kGroupLanes == 0) {
        const View<float> forward = head_of(lse, at.batch, at.head);
        const float log_row_sum = *forward.at(row, 1);
        const long index = long(matrix) * sizes.queries + row;
        reinterpret_cast<device RowStats*>(stats)[index] = RowStats{
            *forward.at(row, 0),
            log_row_sum == neg_inf() ? -neg_inf() : log_row_sum * kLog2E,
            dot - *head_of(d_lse, at.batch, at.head).at(row, 0),
            0};
      }
    }
  }

  // dO . O. Every lane of the simdgroup must call it, even if its `row` is past the last.
  STEELKIT_FUNC float dot_product(Indices at, int row, int in_group) const thread {
    float sum = 0;
    STEELKIT_STREAMING
    for (int col = 8 * in_group; col < ValueDim; col += 8 * kGroupLanes) {
      const Run<T, 8> x = head_of(out, at.batch, at.head).template gathered<8>(at.query, col);
      const Run<T, 8> y = head_of(d_out, at.batch, at.head).template gathered<8>(at.query, col);
      if (Packs && row == at.query) {
        *reinterpret_cast<device Run<T, 8>*>(packed + lse_index(sizes, at) * ValueDim + col) = y;
      }
      STEELKIT_UNROLL
      for (int j = 0; j < 8; ++j) {
        sum += float(x.values[j]) * float(y.values[j]);
      }
    }
    STEELKIT_UNROLL
    for (ushort distance = 1; distance < kGroupLanes; distance *= 2) {
      sum += metal::simd_shuffle_xor(sum, distance);
    }
    return sum;
  }
};

} // namespace attn
} // namespace steelkit
