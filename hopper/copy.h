// The general loaders: the producer warpgroup fills a Block, for strides that TMA cannot take.
//
// `source` starts at the corner, with its rows along the slabs' lines. Nothing outside its rows and
// cols is read, and that part of the block becomes zeros. A fence_async_proxy must come before
// wgmma reads it.
#pragma once

#include <steelkit/hopper/slab.h>
#include <steelkit/core/implicit.h>

namespace steelkit::hopper {

STEELKIT_CONST int kProducerThreads = 128;

STEELKIT_FUNC void producer_barrier() {
  asm volatile("bar.sync 1, %0;" ::"n"(kProducerThreads) : "memory");
}

STEELKIT_FUNC void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

STEELKIT_FUNC void store_pair(uint at, ushort first, ushort second) {
  asm volatile("st.shared.v2.b16 [%0], {%1, %2};" ::"r"(at), "h"(first), "h"(second) : "memory");
}

// One producer thread's share of a Block: pieces of N elements, from every `Step`th line.
template <typename Block, int N, int Step = 1>
struct Pieces {
  using Slab = typename Block::Slab;
  STEELKIT_CONST int kPerLine = Slab::kWidth / N;
  STEELKIT_CONST int kLinesPerPass = kProducerThreads / kPerLine * Step;
  STEELKIT_CONST int kPasses = Slab::kLines / kLinesPerPass;
  STEELKIT_CONST int kCount = Block::kPanels * kPasses;

  uint index; // of the thread
  int phase; // the first line
  uint to; // the block's address

  // Asynchronous, from contiguous rows aligned to a piece. `ViaL1` joins the requests for a sector.
  template <bool ViaL1, int MaxBurst = 16, typename T>
  STEELKIT_FUNC void copy_async(View<T> source) {
    constexpr int kBurst = burst(MaxBurst);
    source.col_stride = 1;
    in_bursts<kBurst>(source, [&](View<T> mine, uint start, auto checked) {
      walk<kBurst>(mine, start, [&](int, const T* from, int valid, uint at) {
        const int bytes = checked ? 2 * greater(0, lesser(N, valid)) : 2 * N;
        if constexpr (ViaL1) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(at), "l"(from),
                       "n"(2 * N), "r"(bytes)
                       : "memory");
        } else {
          asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(at),
                       "l"(from), "r"(bytes)
                       : "memory");
        }
      });
    });
  }

  // Through registers, from any strides. A burst's loads go ahead of its stores.
  template <int MaxBurst, typename T>
  STEELKIT_FUNC void copy_elements(View<T> source) {
    static_assert(N == 2, "elements go in pairs");
    constexpr int kBurst = burst(MaxBurst);
    in_bursts<kBurst>(source, [&](View<T> mine, uint start, auto checked) {
      ushort pairs[kBurst][2];
      walk<kBurst>(mine, start, [&](int i, const T* from, int valid, uint) {
        const auto* first = reinterpret_cast<const ushort*>(from);
        pairs[i][0] = !checked || valid > 0 ? __ldg(first) : 0;
        pairs[i][1] = !checked || valid > 1 ? __ldg(first + mine.col_stride) : 0;
      });
      walk<kBurst>(mine, start, [&](int i, const T*, int, uint at) {
        store_pair(at, pairs[i][0], pairs[i][1]);
      });
    });
  }

  // The same for an Implicit matrix, whose elements are looked up one by one.
  template <typename T, typename Map>
  STEELKIT_FUNC void look_up_elements(Implicit<T, Map> source) {
    static_assert(N == 2, "elements go in pairs");
    in_bursts<1>(source, [&](Implicit<T, Map> mine, uint start, auto) {
      store_pair(
          Slab::swizzled(start), as_type<ushort>(mine.value(0, 0)),
          as_type<ushort>(mine.value(0, 1)));
    });
  }

  // The most pieces that can go together: an even share of a panel, or whole panels.
  static STEELKIT_FUNC constexpr int burst(int most) {
    int count = lesser(kCount, most);
    while (!is_power_of_two(kCount) && kPasses % count) {
      --count;
    }
    return count;
  }

  // Calls body(mine, start, checked) from each `Burst`th piece.
  template <int Burst, typename Matrix, typename Body>
  STEELKIT_FUNC void in_bursts(Matrix source, Body body) {
    const bool whole = source.rows >= Block::kRows && source.cols >= Block::kCols;
    STEELKIT_ROLLED
    for (uint first = 0; first < kCount; first += Burst) {
      // Otherwise the addresses of every path are hoisted out of the K loop together, and spill.
      if constexpr (!IsImplicit<Matrix>::kValue) {
        asm volatile("" : "+r"(index), "+l"(source.row_stride));
      }
      const int panel = first / kPasses;
      const int line = first % kPasses * kLinesPerPass + index / kPerLine * Step + phase;
      const int col = index % kPerLine * N;
      const Matrix mine = source.from(Block::row(panel) + line, Block::col(panel) + col);
      const uint start = to + Block::offset(panel) + line * Slab::kLineBytes + 2 * col;
      whole ? body(mine, start, BoolConstant<false>{}) : body(mine, start, BoolConstant<true>{});
    }
  }

  // Calls visit(i, from, valid elements, address) for each piece of a burst.
  template <int Burst, typename T, typename Visit>
  static STEELKIT_FUNC void walk(View<T> mine, uint start, Visit visit) {
    const T* from = mine.data;
    STEELKIT_UNROLL
    for (int i = 0; i < Burst; ++i) {
      const int panel = i / kPasses;
      const int down = i % kPasses * kLinesPerPass;
      const int row = Block::row(panel) + down;
      from = down ? from + kLinesPerPass * mine.row_stride : mine.at(row, Block::col(panel));
      // The swizzle repeats every eight lines, so at most two addresses need working out.
      const uint at = Slab::swizzled(start + down % 8 * Slab::kLineBytes) +
          down / 8 * 8 * Slab::kLineBytes + Block::offset(panel);
      visit(i, from, row < mine.rows ? mine.cols - Block::col(panel) : 0, at);
    }
  }
};

} // namespace steelkit::hopper
