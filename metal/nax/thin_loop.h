// The nax layer's "thin" loop, for a dense weight and a few rows. There are too few tiles to keep
// enough loads in flight, so a tile is one simdgroup's sums, and WN simdgroups share out its K.
//
// Layout: any strides. Contiguous lines along K are the fast ones.
// Bounds: a tile has one span. Nothing outside its views is read, and only its rows and cols are
// written.
#pragma once

#include <steelkit/gemm/ways.h>
#include <steelkit/nax/fragment_loop.h>

namespace steelkit {
namespace nax {

template <typename T, typename Shape, typename Expected, typename Whole>
struct ThinLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  using Ways = WaySums<Shape, Shape::BM>;
  using Storage = typename Ways::Storage;

  static_assert(Shape::BK % 32 == 0, "BK must be a multiple of 32");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      const Span span = wiring.span(tile, {});
      const int share = ceil_div(span.end - span.begin, Shape::WN * Shape::BK) * Shape::BK;
      const int begin = span.begin + worker.simdgroup * share;
      const Span own = {begin, lesser(begin + share, span.end)};

      Totals sums[kSides] = {};
      if (has_near_lines<Expected>(tile)) {
        add_span<Expected>(sums, tile, own);
      } else {
        add_span<Strided>(sums, tile, own);
      }

      Ways::wait();
      Totals::each([&](int slot, GridCell at) {
        STEELKIT_UNROLL
        for (int side = 0; side < kSides; ++side) {
          storage.sums[worker.simdgroup][side][at.row][at.col] = sums[side].values[slot];
        }
      });
      Ways::template write<Shape::BN>(storage, 1, tile, {0, 0}, epilogue, worker);
    }
  }

 private:
  STEELKIT_CONST int kSides = Shape::kSides;

  using Totals = Sums<T, Shape::BM, Shape::BN>;

  template <typename Found, typename Work>
  static STEELKIT_FUNC void add_span(thread Totals (&sums)[kSides], Work tile, Span span) {
    Windows<T> at = Windows<T>::template of<Found>(tile, {0, 0}, tile.rows, tile.cols, span.begin);
    add_block<Found, Whole::K, T, Shape::BM, Shape::BN, kSides>(sums, at, span.end - span.begin);
  }
};

} // namespace nax
} // namespace steelkit
