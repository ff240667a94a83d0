// The nax layer's "fragments" loop: each simdgroup loads its own operands from device memory into
// registers, and multiplies them there. Edges and K tails are filled with zeros.
//
// Layout: simdgroup (i, j) of WM x WN owns the (i, j)th block of SM x SN sums.
#pragma once

#include <steelkit/nax/blocks.h>
#include <steelkit/nax/fragments.h>

namespace steelkit {
namespace nax {

template <typename T, typename Shape, typename Expected, typename Whole>
struct FragmentLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int SM = Shape::BM / Shape::WM;
  STEELKIT_CONST int SN = Shape::BN / Shape::WN;

  static_assert(Shape::BM % (16 * Shape::WM) == 0, "BM must be a multiple of 16 * WM");
  static_assert(Shape::BN % (32 * Shape::WN) == 0, "BN must be a multiple of 32 * WN");
  static_assert(Shape::BK % 32 == 0, "BK must be a multiple of 32");

  using Accumulator = Sums<T, SM, SN>;

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      Accumulator sums = {};
      if (lines_of<Expected::A>(tile.a).col_stride == 1 &&
          lines_of<Expected::B>(tile.b).col_stride == 1) {
        with_layouts<Expected>(tile.a, tile.b, [&](auto layouts) {
          accumulate(layouts, sums, wiring, tile, worker);
        });
      } else {
        accumulate(Strided(), sums, wiring, tile, worker);
      }
      store(sums, tile, epilogue, worker);
    }
  }

  // sums += this simdgroup's part of the tile. Every thread of the threadgroup must call it.
  template <typename Found, typename Wiring>
  static STEELKIT_FUNC void accumulate(
      Found, thread Accumulator& sums, Wiring wiring, typename Wiring::Work tile, Worker worker) {
    const GridCell first = corner(worker);
    const int rows = Whole::M ? SM : tile.rows - first.row;
    const int cols = Whole::N ? SN : tile.cols - first.col;
    each_block<Shape::BK>(wiring, tile, [&](int k, int depth) {
      if (rows > 0 && cols > 0) {
        add_block<Found>(
            sums,
            window(tile.a, tile.origin.row + first.row, k, rows, depth),
            window(tile.b, k, tile.origin.col + first.col, depth, cols));
      }
    });
  }

  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void
  store(const thread Accumulator& sums, Work tile, Epilogue epilogue, Worker worker) {
    const GridCell first = corner(worker);
    Accumulator::each([&](int i, GridCell at) {
      write_result<Whole>(tile, epilogue, {first.row + at.row, first.col + at.col}, sums.values[i]);
    });
  }

 private:
  static STEELKIT_FUNC GridCell corner(Worker worker) {
    return {worker.simdgroup / Shape::WN * SM, worker.simdgroup % Shape::WN * SN};
  }

  // sums += a b. The strided path is kept small: half the step, and one way to load.
  template <typename Found>
  static STEELKIT_FUNC void add_block(thread Accumulator& sums, View<T> a, View<T> b) {
    using Step = Atom<T, Found::A, Found::B>;
    constexpr bool kStrided = Found::A == Layout::Any;
    constexpr int SK = kStrided ? 16 : 32;

    STEELKIT_ROLLED
    for (int k = 0; k < a.cols; k += SK) {
      const bool unchecked = !kStrided && (Whole::K || k + SK <= a.cols);
      Fragments<Step, Role::Left, SM, SK> left;
      Fragments<Step, Role::Right, SK, SN> right;
      if (unchecked && a.rows >= SM) {
        left.load_unsafe(a.from(0, k));
      } else {
        left.load_safe(a.from(0, k));
      }
      if (unchecked && b.cols >= SN) {
        right.load_unsafe(b.from(k, 0));
      } else {
        right.load_safe(b.from(k, 0));
      }
      multiply_add(sums, left, right);
    }
  }
};

} // namespace nax
} // namespace steelkit
