// The online softmax of one row, and the two destinations of a finished row.
//
// Every layer's forward loop is FlashAttention's. With m the row max and l the row sum, it does
// this for each block of keys, and ends with O = O / l:
//
//   S  = mask(score_mod(Q K^T))
//   m' = max(m, rowmax S)
//   P  = exp(S - m')
//   l  = exp(m - m') l + rowsum P
//   O  = exp(m - m') O + P V
//
// Here and in the loops, exp(x) is short for exp2(x * softmax_scale * log2(e)).
//
// Layout: FinalOutput and PartialOutput each give their own.
// Bounds: a destination does not test `at`, which must be a real row.
#pragma once

#include <steelkit/attn/scores.h>
#include <steelkit/core/math.h>

namespace steelkit {
namespace attn {

// Scores come from a score function's apply(), and `scale` is its softmax_scale(). The lanes that
// share a row all have the same m. Each has its own part of l, and they add those up at the end.
struct Softmax {
  float row_max = kLowest; // finite, so that a row with no visible key needs no case of its own
  float row_sum = 0;

  // m' = max(m, score),  l = exp(m - m') l.  Returns exp(m - m'), by which to rescale O.
  STEELKIT_FUNC float update_max(float score, float scale) thread {
    const float old_max = row_max;
    row_max = STEELKIT_EXACT(fmax)(row_max, score);
    const float rescale = shifted_exp(old_max, scale);
    row_sum *= rescale;
    return rescale;
  }

  // p = exp(score - m),  l += p.  Returns p. The score must be at most m.
  STEELKIT_FUNC float accumulate_exp(float score, float scale) thread {
    const float p = shifted_exp(score, scale);
    row_sum += p;
    return p;
  }

  // exp(score - m). Subtracting before scaling makes it exactly 1 at the max, however large m is.
  STEELKIT_FUNC float shifted_exp(float score, float scale) const thread {
    return metal::fast::exp2((score - row_max) * (scale * kLog2E));
  }

  STEELKIT_FUNC float max_logit(float scale) const thread {
    return row_sum == 0 ? kLowest : row_max * scale;
  }
};

// A destination has
//   row(sizes, at, split)      where a query's ValueDim results go, adjacent and aligned
//   finalize(sizes, at, split, softmax, scale, is_writer)
//                              the factor to apply to the row of O before storing it
// finalize() needs the whole row's l. It also stores m and l, in the one thread that `is_writer`.

// A query's place in O, which is (batch, query, head).
STEELKIT_FUNC long row_index(Sizes sizes, Indices at) {
  return (long(at.batch) * sizes.queries + at.query) * sizes.heads + at.head;
}

// Its place in the log-sum-exp, which is (batch, head, query).
STEELKIT_FUNC long lse_index(Sizes sizes, Indices at) {
  return (long(at.batch) * sizes.heads + at.head) * sizes.queries + at.query;
}

struct NoSinks {
  STEELKIT_FUNC float at(uint) const thread { return neg_inf(); }
};

// O is (batch, query, head, ValueDim). The log-sum-exp is (batch, head, query, 2), and is stored as
// its two terms: the largest logit, and log(l). An attention sink counts as one more logit.
template <typename U, int ValueDim, typename Sinks = NoSinks, bool HasLse = false>
struct FinalOutput {
  using Element = U;

  device U* out;
  Sinks sinks;
  device float* lse;

  STEELKIT_FUNC device U* row(Sizes sizes, Indices at, int) const thread {
    return out + row_index(sizes, at) * ValueDim;
  }

  STEELKIT_FUNC float finalize(
      Sizes sizes, Indices at, int, Softmax softmax, float scale, bool is_writer) const thread {
    Softmax with_sink = {softmax.max_logit(scale), softmax.row_sum};
    const float sink = float(sinks.at(at.head));
    const float rescale = with_sink.update_max(sink, 1);
    with_sink.accumulate_exp(sink, 1);
    if (HasLse && is_writer) {
      const long index = lse_index(sizes, at);
      lse[2 * index] = with_sink.row_max;
      lse[2 * index + 1] = math::log(with_sink.row_sum);
    }
    return with_sink.row_sum == 0 ? 0 : rescale / with_sink.row_sum;
  }
};

// Where the splits of the row with a given row_index() lie. Here every row has the same number.
struct EvenSplits {
  int splits;

  STEELKIT_FUNC int count(Sizes, long) const thread { return splits; }
  STEELKIT_FUNC long first(Sizes, long row) const thread { return row * splits; }
};

// The result of one key split, for kernels/attention_combine.h. It is (batch, query, head, split,
// ValueDim + 4): a row of O, not yet divided by l, then its largest logit, its l and padding.
template <int ValueDim, typename Splits = EvenSplits>
struct PartialOutput {
  using Element = float;
  STEELKIT_CONST int kLength = ValueDim + 4;

  device float* partials;
  Splits splits;

  STEELKIT_FUNC device float* row(Sizes sizes, Indices at, int split) const thread {
    return partials + (splits.first(sizes, row_index(sizes, at)) + split) * kLength;
  }

  STEELKIT_FUNC float finalize(
      Sizes sizes, Indices at, int split, Softmax softmax, float scale,
      bool is_writer) const thread {
    if (is_writer) {
      *reinterpret_cast<device Run<float, 4>*>(row(sizes, at, split) + ValueDim) = Run<float, 4>{
          {softmax.max_logit(scale), softmax.row_sum, 0, 0}};
    }
    return 1;
  }
};

} // namespace attn
} // namespace steelkit
