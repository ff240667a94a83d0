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
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int SM = Shape::BM / Shape::WM;
  STEELKIT_CONST int SN = Shape::BN / Shape::WN;

  static_assert(Shape::BM % (16 * Shape::WM) == 0, "BM must be a multiple of 16 * WM");
  static_assert(Shape::BN % (32 * Shape::WN) == 0, "BN must be a multiple of 32 * WN");
  static_assert(Shape::BK % 32 == 0, "BK must be a multiple of 32");

  struct Accumulator {
    Sums<T, SM, SN> sides[kSides];
  };

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      Accumulator sums = {};
      if (lines_of<Expected::A>(tile.a).col_stride == 1 &&
          lines_of<Expected::B>(tile.b[0]).col_stride == 1 &&
          lines_of<Expected::B>(tile.b[kSides - 1]).col_stride == 1) {
        with_layouts<Expected>(tile.a, tile.b[0], [&](auto layouts) {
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
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      if constexpr (Wiring::kScaled) {
        // Scaling an operand would round it, so each span is summed apart.
        Accumulator part = {};
        add_span<Found>(part, tile, span, worker);
        STEELKIT_UNROLL
        for (int i = 0; i < kSides * kValues; ++i) {
          sums.sides[i / kValues].values[i % kValues] +=
              span.scale * part.sides[i / kValues].values[i % kValues];
        }
      } else {
        add_span<Found>(sums, tile, span, worker);
      }
    }
  }

  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void
  store(const thread Accumulator& sums, Work tile, Epilogue epilogue, Worker worker) {
    const GridCell first = corner(worker);
    Sums<T, SM, SN>::each([&](int i, GridCell at) {
      const GridCell cell = {first.row + at.row, first.col + at.col};
      write_result<Whole, kSides>(
          tile, epilogue, cell, sums.sides[0].values[i], sums.sides[kSides - 1].values[i]);
    });
  }

 private:
  STEELKIT_CONST int kValues = SM * SN / kLanes;

  static STEELKIT_FUNC GridCell corner(Worker worker) {
    return {worker.simdgroup / Shape::WN * SM, worker.simdgroup % Shape::WN * SN};
  }

  template <typename Found, typename Work>
  static STEELKIT_FUNC void
  add_span(thread Accumulator& sums, Work tile, Span span, Worker worker) {
    const GridCell first = corner(worker);
    const int rows = Whole::M ? SM : tile.rows - first.row;
    const int cols = Whole::N ? SN : tile.cols - first.col;
    each_block<Shape::BK>(span, [&](int k, int depth) {
      if (rows > 0 && cols > 0) {
        const View<T> b[2] = {
            window(tile.b[0], k, tile.origin.col + first.col, depth, cols),
            window(tile.b[kSides - 1], k, tile.origin.col + first.col, depth, cols)};
        add_block<Found>(sums, window(tile.a, tile.origin.row + first.row, k, rows, depth), b);
      }
    });
  }

  // sums += a b, for each side. The strided path is kept small: half the step, and one way to load.
  template <typename Found>
  static STEELKIT_FUNC void
  add_block(thread Accumulator& sums, View<T> a, const thread View<T> (&b)[2]) {
    using Step = Atom<T, Found::A, Found::B>;
    constexpr bool kStrided = Found::A == Layout::Any;
    constexpr int SK = kStrided ? 16 : 32;

    STEELKIT_ROLLED
    for (int k = 0; k < a.cols; k += SK) {
      const bool unchecked = !kStrided && (Whole::K || k + SK <= a.cols);
      Fragments<Step, Role::Left, SM, SK> left;
      if (unchecked && a.rows >= SM) {
        left.load_unsafe(a.from(0, k));
      } else {
        left.load_safe(a.from(0, k));
      }
      STEELKIT_UNROLL
      for (int side = 0; side < kSides; ++side) {
        Fragments<Step, Role::Right, SK, SN> right;
        const int cols = b[side].cols;
        if (unchecked && cols >= SN) {
          right.load_unsafe(b[side].from(k, 0));
        } else {
          right.load_safe(b[side].from(k, 0));
        }
        multiply_add(sums.sides[side], left, right);
      }
    }
  }
};

} // namespace nax
} // namespace steelkit
