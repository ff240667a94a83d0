// Where the sums of warps that shared out K meet, in shared memory, and leave through the epilogue.
//
// Layout: with J sixteens of lines over all sides, lane (r, q) of 8 x 4 has in
// Sums[m J + j][2 h + i] line 16 j + 8 h + r of row 8 m + 2 q + i.
#pragma once

#include <steelkit/hopper/msl.h>
#include <steelkit/core/tile.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit::hopper {

// Each row ends in `Spare` columns that are the caller's. The warps must meet between put() and
// write(), and again afterwards.
template <typename Shape, int Spare>
struct PartialSums {
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kCols = kSides * Shape::BN;
  STEELKIT_CONST int kRows = greater(Shape::BM, 8);
  STEELKIT_CONST int kFragments = kRows / 8 * kCols / 16;

  using Sums = float[kFragments][4];

  float values[Shape::WN][kRows][kCols + Spare];

  STEELKIT_FUNC void put(const Sums& sums, Worker worker) {
    STEELKIT_UNROLL
    for (int i = 0; i < 4 * kFragments; ++i) {
      const int row = i / (kCols / 4) * 8 + worker.lane % 4 * 2 + i % 2;
      const int col = i / 2 * 8 % kCols + worker.lane / 4;
      values[worker.simdgroup][row][col] = sums[i / 4][i % 4];
    }
  }

  // A row's totals are multiplied by factor(row).
  template <typename Work, typename Epilogue, typename Factor>
  STEELKIT_FUNC void
  write(const Work& tile, Epilogue epilogue, Worker worker, Factor factor) const {
    STEELKIT_ROLLED
    for (uint i = worker.index(); i < tile.rows * Shape::BN; i += Shape::kThreads) {
      const int row = i / Shape::BN;
      const int col = i % Shape::BN;
      float totals[kSides] = {};
      STEELKIT_UNROLL
      for (int j = 0; j < Shape::WN * kSides; ++j) {
        totals[j % kSides] += values[j / kSides][row][j % kSides * Shape::BN + col];
      }
      const float by = factor(row);
      if (col < tile.cols) {
        const auto at = tile.origin.moved(row, col);
        const float y = transform<kSides>(epilogue, by * totals[0], by * totals[kSides - 1], at);
        tile.out.write(row, col, y);
      }
    }
  }
};

} // namespace steelkit::hopper
