// The reductions that a softmax's normalizer and a cross-entropy need.
//
// Layout: `parts` has a row for each row of one matrix, and a column for each of its parts.
// Bounds: only the parts that the result has are written.
#pragma once

#include <steelkit/core/math.h>
#include <steelkit/gemm/reductions.h>

namespace steelkit {

// parts[row, part] = log(sum(exp(y))). A row's own is the log-sum-exp of its parts.
struct LogSumExp {
  Output<float> parts;

  // exp(y - peak).
  static STEELKIT_FUNC float weight(float y, float peak) {
    return metal::fast::exp2((y - peak) * kLog2E);
  }

  template <typename Row>
  STEELKIT_FUNC void reduce(Row row) const thread {
    float peak = kLowest; // finite, so that a part of -inf alone needs no case of its own
    STEELKIT_UNROLL
    for (int i = 0; i < Row::kCount; ++i) {
      row.values[i] = row.has(i) ? row.values[i] : neg_inf();
      peak = STEELKIT_EXACT(fmax)(peak, row.values[i]);
    }
    peak = row.max(peak);
    float total = 0;
    STEELKIT_UNROLL
    for (int i = 0; i < Row::kCount; ++i) {
      total += weight(row.values[i], peak);
    }
    total = row.sum(total);
    if (row.records) {
      parts.write(row.first.row, row.part(), peak + math::log(total));
    }
  }
};

// The two terms of a cross-entropy: the parts' log-sum-exps, and each row's result at its target.
// A target is clamped to [0, last], so exactly one lane has it.
struct CrossEntropy {
  LogSumExp normalizer;
  PerColumn<int> targets; // one for each row
  int last;
  device float* picked;

  template <typename Row>
  STEELKIT_FUNC void reduce(Row row) const thread {
    const int offset = lesser(greater(targets.at(row.first.row), 0), last) - row.first.col;
    normalizer.reduce(row);
    if (uint(offset) < uint(lesser(row.cols, Row::kWidth))) { // seldom, in a long row
      STEELKIT_UNROLL
      for (int i = 0; i < Row::kCount; ++i) {
        if (row.offsets[i] == offset) {
          picked[row.first.row] = row.values[i];
        }
      }
    }
  }
};

} // namespace steelkit
