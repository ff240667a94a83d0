// The nax layer's "thin" loop, for a dense weight and a few rows. There are too few tiles to keep
// enough loads in flight, so a tile is one simdgroup's sums, and WN simdgroups share out its K.
//
// Layout: any strides. Contiguous lines along K are the fast ones.
// Bounds: a tile has one span. Nothing outside its views is read, and only its rows and cols are
// written.
#pragma once

#include <steelkit/gemm/sliced_k.h>
#include <steelkit/nax/fragment_loop.h>

namespace steelkit {
namespace nax {

template <
    typename T, typename Shape, typename Expected, typename Whole, typename Prologue = NoPrologue>
struct ThinLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  using Slices = SlicedK<Shape, Shape::BM>;
  using Storage = WithFactors<typename Slices::Storage, Prologue, Shape::BM>;

  static_assert(Shape::BK % 32 == 0, "BK must be a multiple of 32");
  static_assert(
      Expected::A == Layout::RowMajor && Expected::B == Layout::ColumnMajor, "B must be a weight");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker,
      Prologue prologue = {}) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      const Span span = wiring.span(tile, {});
      const int share = ceil_div(span.end - span.begin, Shape::WN * Shape::BK) * Shape::BK;
      const int begin = span.begin + worker.simdgroup * share;
      const int end = lesser(begin + share, span.end);

      const Rows rows = measured<kThreads>(prologue, tile, storage, worker);
      Totals sums[kSides] = {};
      const bool near = has_near_lines<Expected>(tile);
      const int k = near ? add_whole_blocks(sums, tile, rows, begin, end) : begin;
      if (k < end) {
        Windows<T> at = Windows<T>::template of<Strided>(tile, {0, 0}, tile.rows, tile.cols, k);
        add_block<Strided, false, T, Shape::BM, Shape::BN, kSides>(
            sums, at, end - k, rows.from(0, k));
      }

      Slices::wait();
      Totals::each([&](int slot, GridCell at) {
        STEELKIT_UNROLL
        for (int side = 0; side < kSides; ++side) {
          storage.own.sums[worker.simdgroup][side][at.row][at.col] = sums[side].values[slot];
        }
      });
      Slices::template write<Shape::BN>(storage.own, 1, tile, {0, 0}, epilogue, worker);
    }
  }

 private:
  STEELKIT_CONST int kSides = Shape::kSides;

  using Rows = MeasuredRows<Prologue>;
  using Totals = Sums<T, Shape::BM, Shape::BN>;
  using Step = Atom<T, Layout::RowMajor, Layout::ColumnMajor>;

  // Returns where it stopped. Lines past the last repeat it.
  template <typename Work>
  static STEELKIT_FUNC int add_whole_blocks(
      thread Totals (&sums)[kSides], const thread Work& tile, Rows rows, int k, int end) {
    STEELKIT_ROLLED
    for (; k + Shape::BK <= end; k += Shape::BK) {
      STEELKIT_UNROLL
      for (int step = 0; step < Shape::BK; step += 32) {
        add_step(sums, tile, rows, k + step);
      }
    }
    return k;
  }

  template <typename Work>
  static STEELKIT_FUNC void
  add_step(thread Totals (&sums)[kSides], const thread Work& tile, Rows rows, int k) {
    const NearView<T> a = tile.a.near(tile.origin.row).template unclamped_if<Whole::M>();
    Fragments<Step, Role::Left, Shape::BM, 32> of_a;
    of_a.fill([&](int row, int i) { return a.data[a.offset(row) + paired(i) + k]; });
    of_a.transform(rows.from(0, k), true);
    STEELKIT_UNROLL
    for (int side = 0; side < kSides; ++side) {
      const NearView<T> b =
          tile.b[side].transposed().near(tile.origin.col).template unclamped_if<Whole::N>();
      Fragments<Step, Role::Right, 32, Shape::BN> of_b;
      of_b.fill([&](int i, int col) { return b.data[b.offset(col) + paired(i) + k]; });
      multiply_add(sums[side], of_a, of_b);
    }
  }
};

} // namespace nax
} // namespace steelkit
