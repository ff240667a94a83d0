// The terms of a cross-entropy from a warp's 16 x N sums, with one part for each row of the tile.
//
// It gives what CrossEntropy's own reduce() would for a part of N columns, which would spill. The
// lane's two rows go together, so that one's shuffles and logarithm hide the other's.
#pragma once

#include <steelkit/hopper/addends.h>
#include <steelkit/gemm/log_sum_exp.h>

namespace steelkit::hopper {

// `Transform` must read no operands but a leading bias: so many loads at once would spill.
template <typename Transform>
struct ReduceTile {
  Transform transform;
  CrossEntropy terms;
};

// Nothing is left to store.
template <typename T, int N, typename Transform>
struct Addends<T, N, ReduceTile<Transform>> {
  using Epilogue = ReduceTile<Transform>;
  STEELKIT_CONST bool kUsesStaging = false;

  Addends<T, N, Transform> leading;
  int targets[2];

  STEELKIT_FUNC void fetch(const Epilogue& epilogue, WarpPart<0> part) {
    leading.fetch(epilogue.transform, part);
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lesser(part.lane / 4 + 8 * half, part.rows - 1);
      targets[half] = epilogue.terms.targets.at(part.origin.row + row);
    }
  }

  STEELKIT_FUNC NoStore add_to(float* sums, const Epilogue& epilogue, WarpPart<0> part) {
    const auto rest = leading.add_to(sums, epilogue.transform, part);
    const CrossEntropy& terms = epilogue.terms;
    const int row = part.origin.row + part.lane / 4, first = col_of(0, part.lane);
    float y[N / 2];
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      y[i] = rest.apply(sums[i], part.origin);
    }
    if (part.cols < N) {
      STEELKIT_UNROLL
      for (int i = 0; i < N / 2; ++i) {
        y[i] = col_of(i, 0) < part.cols - first ? y[i] : neg_inf();
      }
    }

    // A lone warp waits for each step of a chain, so there are four: two for each row.
    float peaks[4], totals[4] = {};
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      peaks[i % 4] = fmaxf(i < 4 ? kLowest : peaks[i % 4], y[i]);
    }
    const float peak[] = {
        RowLanes::max(fmaxf(peaks[0], peaks[1])), RowLanes::max(fmaxf(peaks[2], peaks[3]))};
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      totals[i % 4] += LogSumExp::weight(y[i], peak[half_of(i)]);
    }
    const float total[] = {
        RowLanes::sum(totals[0] + totals[1]), RowLanes::sum(totals[2] + totals[3])};

    // Two of the four lanes each record a row.
    if (const int half = part.lane % 4; half < 2 && part.lane / 4 + 8 * half < part.rows) {
      const float value = (half ? peak[1] : peak[0]) + math::log(half ? total[1] : total[0]);
      terms.normalizer.parts.write(row + 8 * half, uint(part.origin.col) / N, value);
    }
    STEELKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint offset = lesser(greater(targets[half], 0), terms.last) - part.origin.col - first;
      if (offset < N && offset % 8 < 2 && part.lane / 4 + 8 * half < part.rows) { // seldom
        float picked = 0;
        STEELKIT_UNROLL
        for (int i = 0; i < N / 2; ++i) {
          picked = half_of(i) == half && col_of(i, 0) == offset ? y[i] : picked;
        }
        terms.picked[row + 8 * half] = picked;
      }
    }
    return {};
  }
};

} // namespace steelkit::hopper
