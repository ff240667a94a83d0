// The online softmax of one row, and the two places where a finished row can go.
//
// Layout: Final and Partial each give their own.
// Bounds: a destination does not test `at`, which must be a real row.
#pragma once

#include <steelkit/attn/scores.h>
#include <steelkit/core/math.h>

namespace steelkit {
namespace attn {

STEELKIT_CONST float kLowest = -3.40282347e38f;

// The score of a key that is hidden.
STEELKIT_FUNC float hidden() { return as_type<float>(0xFF800000u); }

// Scores are a score function's apply(), and `factor` is its factor(). Lanes that share a row keep
// the same peak and their own part of the total, and add those up once, at the end.
struct Softmax {
  float peak = kLowest; // finite, so that a row with no visible key needs no case of its own
  float total = 0; // of the weights so far

  // Lifts the peak to at least `score`. Returns what earlier weights are to be multiplied by.
  STEELKIT_FUNC float lift(float score, float factor) thread {
    const float before = peak;
    peak = STEELKIT_EXACT(fmax)(peak, score);
    const float decay = relative(before, factor);
    total *= decay;
    return decay;
  }

  // The weight of a score no higher than the peak, which joins the total.
  STEELKIT_FUNC float admit(float score, float factor) thread {
    const float weight = relative(score, factor);
    total += weight;
    return weight;
  }

  // Subtracting first keeps the peak's own weight exactly 1, however large the logits are.
  STEELKIT_FUNC float relative(float score, float factor) const thread {
    return metal::fast::exp2((score - peak) * (factor * kLog2E));
  }

  STEELKIT_FUNC float highest_logit(float factor) const thread {
    return total == 0 ? kLowest : peak * factor;
  }
};

// A destination has
//   row(sizes, at, part)       where a query's ValueDim results go, adjacent and aligned
//   close(sizes, at, part, softmax, factor, records)
//                              what to multiply the row's sums by first. `softmax` has the whole
//                              row's total. One of the threads that call it for a row `records`.

STEELKIT_FUNC long row_index(Sizes sizes, Place at) {
  return (long(at.batch) * sizes.queries + at.query) * sizes.heads + at.head;
}

struct NoSinks {
  STEELKIT_FUNC float at(uint) const thread { return hidden(); }
};

// The result is (batch, query, head, ValueDim). Statistics are (batch, head, query, 2): the highest
// logit and the log of the total under it, which add up to the log-sum-exp. A sink counts in both.
template <typename U, int ValueDim, typename Sinks = NoSinks, bool HasStatistics = false>
struct Final {
  using Element = U;

  device U* result;
  Sinks sinks;
  device float* statistics;

  STEELKIT_FUNC device U* row(Sizes sizes, Place at, int) const thread {
    return result + row_index(sizes, at) * ValueDim;
  }

  STEELKIT_FUNC float
  close(Sizes sizes, Place at, int, Softmax softmax, float factor, bool records) const thread {
    Softmax all = {softmax.highest_logit(factor), softmax.total};
    const float sink = float(sinks.at(at.head));
    const float decay = all.lift(sink, 1);
    all.admit(sink, 1);
    if (HasStatistics && records) {
      const long index = (long(at.batch) * sizes.heads + at.head) * sizes.queries + at.query;
      statistics[2 * index] = all.peak;
      statistics[2 * index + 1] = math::log(all.total);
    }
    return all.total == 0 ? 0 : decay / all.total;
  }
};

// One part of the keys, for kernels/attention_combine.h: (batch, query, head, part, ValueDim + 4).
// A row's unscaled sums are followed by its highest logit, its total and padding.
template <int ValueDim>
struct Partial {
  using Element = float;
  STEELKIT_CONST int kLength = ValueDim + 4;

  device float* partials;
  int parts;

  STEELKIT_FUNC device float* row(Sizes sizes, Place at, int part) const thread {
    return partials + (row_index(sizes, at) * parts + part) * kLength;
  }

  STEELKIT_FUNC float
  close(Sizes sizes, Place at, int part, Softmax softmax, float factor, bool records) const thread {
    if (records) {
      *reinterpret_cast<device Run<float, 4>*>(row(sizes, at, part) + ValueDim) = Run<float, 4>{
          {softmax.highest_logit(factor), softmax.total, 0, 0}};
    }
    return 1;
  }
};

} // namespace attn
} // namespace steelkit
