// Sorted gather's first launch: one threadgroup cuts each expert's rows into ranges of up to BM.
//
// Layout: a count, then that many RowRanges. The rest of the table is filled with empty ones.
// Bounds: a binary search is monotonic in its key even over unsorted values. So whatever the
// indices are, the ranges hold every row exactly once.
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
      // Two binary searches, side by side, so that their loads overlap.
      int begin = 0;
      int end = 0;
      for (int step = 1 << (31 - metal::clz(uint(rows))); step > 0; step /= 2) {
        begin += are_below(expert, uint(begin) + step, indices, rows, experts) ? step : 0;
        end += are_below(expert + 1, uint(end) + step, indices, rows, experts) ? step : 0;
      }

      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      storage.counts[worker.index()] = ceil_div(end - begin, BM);
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
      int slot = 0;
      for (int other = 0; other < lesser(Threads, experts + 1 - lowest); ++other) {
        slot = other == worker.index() ? count : slot;
        count += storage.counts[other];
      }
      for (int row = begin; row < end; row += BM) {
        ranges[slot++] = RowRange{row, lesser(BM, end - row), expert < experts ? expert : -1};
      }
    }

    // Each range is full, or is the last of an expert that has rows.
    const int capacity = rows / BM + lesser(experts + 2, rows);
    for (int slot = count + worker.index(); slot < capacity; slot += Threads) {
      ranges[slot] = RowRange{0, 0, -1};
    }
    if (worker.index() == 0) {
      table[0] = count;
    }
  }

 private:
  // Whether there are `count` rows, and the last of them belongs to a lower expert.
  template <typename Index>
  static STEELKIT_FUNC bool
  are_below(int expert, uint count, PerColumn<Index> indices, uint rows, int experts) {
    const bool exist = count <= rows;
    return (clamped(indices.at(exist ? count - 1 : 0), experts) < expert) && exist;
  }
};

} // namespace steelkit
