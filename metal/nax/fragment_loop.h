// The nax layer's "fragments" loop: each simdgroup loads its own operands from device memory into
// registers, and multiplies them there. Edges and K tails are filled with zeros.
//
// Layout: any strides. The simdgroups share the tile as in part.h.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/nax/fragments.h>
#include <steelkit/nax/part.h>

namespace steelkit {
namespace nax {

template <typename T, typename Shape, typename Expected, typename Whole>
struct FragmentLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      const Part part = Part::of(tile, worker);
      Accumulator sums = {};
      if (lines_of<Expected::A>(tile.a).col_stride == 1 &&
          lines_of<Expected::B>(tile.b[0]).col_stride == 1 &&
          lines_of<Expected::B>(tile.b[kSides - 1]).col_stride == 1) {
        with_layouts<Expected>(tile.a, tile.b[0], [&](auto layouts) {
          accumulate(layouts, sums, wiring, tile, part);
        });
      } else {
        accumulate(Strided(), sums, wiring, tile, part);
      }
      part.store(sums.sides, tile, epilogue);
    }
  }

  // One tile, by the strided path alone. Every thread of the threadgroup must call it.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run_any_strides(
      Wiring wiring, typename Wiring::Work tile, Epilogue epilogue, threadgroup Storage&,
      Worker worker) {
    const Part part = Part::of(tile, worker);
    Accumulator sums = {};
    accumulate(Strided(), sums, wiring, tile, part);
    part.store(sums.sides, tile, epilogue);
  }

 private:
  using Part = SimdgroupPart<Shape, Whole>;

  STEELKIT_CONST int SM = Part::SM;
  STEELKIT_CONST int SN = Part::SN;
  STEELKIT_CONST int kValues = SM * SN / kLanes;

  struct Accumulator {
    Sums<T, SM, SN> sides[kSides];
  };

  // sums += this simdgroup's part of the tile. Every thread of the threadgroup must call it.
  template <typename Found, typename Wiring>
  static STEELKIT_FUNC void accumulate(
      Found, thread Accumulator& sums, Wiring wiring, typename Wiring::Work tile, Part part) {
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      if constexpr (Wiring::kScaled) {
        // Scaling an operand would round it, so each span is summed apart.
        Accumulator apart = {};
        add_span<Found>(apart, tile, span, part);
        STEELKIT_UNROLL
        for (int i = 0; i < kSides * kValues; ++i) {
          sums.sides[i / kValues].values[i % kValues] +=
              span.scale * apart.sides[i / kValues].values[i % kValues];
        }
      } else {
        add_span<Found>(sums, tile, span, part);
      }
    }
  }

  template <typename Found, typename Work>
  static STEELKIT_FUNC void add_span(thread Accumulator& sums, Work tile, Span span, Part part) {
    const int row = tile.origin.row + part.first.row;
    const int col = tile.origin.col + part.first.col;
    each_block<Shape::BK>(span, [&](int k, int depth) {
      if (part.rows > 0 && part.cols > 0) {
        const View<T> b[2] = {
            window(tile.b[0], k, col, depth, part.cols),
            window(tile.b[kSides - 1], k, col, depth, part.cols)};
        add_block<Found>(sums, window(tile.a, row, k, part.rows, depth), b);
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
