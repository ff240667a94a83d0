// The end of a sliced-K product: a threadgroup's simdgroups have each taken a slice of K, and now
// add up their sums.
//
// Layout: sums[slice][side][row][col], for `Rows` rows of the tile at a time. With a prologue,
// column BN of side 0 has the slice's part of the row's total.
// Bounds: only the tile's rows and cols are written. Every thread must call write().
#pragma once

#include <steelkit/core/tile.h>
#include <steelkit/gemm/prologues.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit {

template <typename Shape, int Rows, typename Prologue = NoPrologue>
struct SlicedK {
  STEELKIT_CONST int kSides = Shape::kSides;

  static_assert(Shape::WM == 1, "the WN simdgroups take turns along K, so WM must be 1");

  struct Storage {
    float sums[Shape::WN][kSides][Rows][Shape::BN + HasPrologue<Prologue>::kValue];
  };

  static_assert(sizeof(Storage) <= 32768, "the simdgroups' sums exceed 32 KB: lower BN or WN");

  // Comes before the sums are stored, since the last ones may still be being read.
  static STEELKIT_FUNC void wait() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  // The results from `corner` of the tile on, with a thread for each. Sums are times `factor`.
  template <int Cols, typename Work, typename Epilogue>
  static STEELKIT_FUNC void write(
      threadgroup Storage& storage, float factor, const thread Work& tile, GridCell corner,
      Epilogue epilogue, Worker worker, Prologue prologue = {}) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    STEELKIT_ROLLED
    for (uint i = worker.index(); i < Rows * Cols; i += Shape::kThreads) {
      float totals[kSides] = {};
      STEELKIT_UNROLL
      for (int j = 0; j < Shape::WN * kSides; ++j) {
        totals[j % kSides] += factor * storage.sums[j / kSides][j % kSides][i / Cols][i % Cols];
      }
      if constexpr (HasPrologue<Prologue>::kValue) {
        float of_row = 0;
        STEELKIT_UNROLL
        for (int slice = 0; slice < Shape::WN; ++slice) {
          of_row += storage.sums[slice][0][i / Cols][Shape::BN];
        }
        STEELKIT_UNROLL
        for (int side = 0; side < kSides; ++side) {
          totals[side] *= prologue.factor(of_row, tile.a.cols);
        }
      }
      const int row = corner.row + i / Cols, col = corner.col + i % Cols;
      if (row < tile.rows && col < tile.cols) {
        const auto at = tile.origin.moved(row, col);
        tile.out.write(row, col, transform<kSides>(epilogue, totals[0], totals[kSides - 1], at));
      }
    }
  }
};

} // namespace steelkit
