// Sorted gather's first launch: one threadgroup cuts each expert's rows into ranges of up to BM.
//
// Layout: a count, then `capacity` RowRanges, of which the first `count` are in use.
// Bounds: a binary search is monotonic in its key even over unsorted values. So whatever the indices
// are, the ranges hold every row exactly once.
#pragma once

#include <steelkit/core/operands.h>

namespace steelkit {

struct RowRange {
  int first;
  int rows;
  int expert; // -1 for indices that name none
};

template <int Threads, int BM>
struct TileTable {
  STEELKIT_CONST int kThreads = Threads;

  struct Storage {
    int counts[Threads];
  };

  template <typename Index>
  static STEELKIT_FUNC void run(
      PerColumn<Index> indices,
      int rows,
      int experts,
      device int* table,
      threadgroup Storage& storage,
      Worker worker) {
    device RowRange* ranges = reinterpret_cast<device RowRange*>(table + 1);
    int count = 0;
    // Expert -1 stands for all indices below the experts, and `experts` for all above.
    for (int lowest = -1; lowest <= experts; lowest += Threads) {
      const int expert = lowest + worker.index();
      const int begin = first_row_from(expert, indices, rows, experts);
      const int end = first_row_from(expert + 1, indices, rows, experts);

      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      storage.counts[worker.index()] = ceil_div(end - begin, BM);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      int slot = 0;
      for (int other = 0; other < lesser(Threads, experts + 1 - lowest); ++other) {
        slot = other == worker.index() ? count : slot;
        count += storage.counts[other];
      }
      for (int row = begin; row < end; row += BM) {
        ranges[slot++] = {row, lesser(BM, end - row), expert < experts ? expert : -1};
      }
    }

    // Each range is full, or is the last of an expert that has rows.
    const int capacity = rows / BM + lesser(experts + 2, rows);
    for (int slot = count + worker.index(); slot < capacity; slot += Threads) {
      ranges[slot] = {0, 0, -1};
    }
    if (worker.index() == 0) {
      table[0] = count;
    }
  }

 private:
  template <typename Index>
  static STEELKIT_FUNC int
  first_row_from(int expert, PerColumn<Index> indices, int rows, int experts) {
    int low = 0;
    for (int high = rows; low < high;) {
      const int middle = low + (high - low) / 2;
      const bool before = clamped(indices.at(middle), experts) < expert;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }
};

} // namespace steelkit
