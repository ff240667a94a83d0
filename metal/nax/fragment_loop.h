// The nax layer's "fragments" loop: each simdgroup loads its own operands from device memory into
// registers, and multiplies them there. Edges and K tails are filled with zeros.
//
// Layout: any strides. The simdgroups share the tile as in part.h.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/gemm/prologues.h>
#include <steelkit/nax/fragments.h>
#include <steelkit/nax/implicit.h>
#include <steelkit/nax/part.h>

namespace steelkit {
namespace nax {

// A simdgroup's rows of A and columns of each B. They move along K, so no step multiplies a stride.
template <typename T, typename A = View<T>, typename B = View<T>>
struct Windows {
  A a;
  B b[2];

  // From `corner` of the tile and step `k` on.
  template <typename Found, typename Work>
  static STEELKIT_FUNC Windows of(Work tile, GridCell corner, int rows, int cols, int k) {
    constexpr int kLast = sizeof(tile.b) / sizeof(tile.b[0]) - 1;
    const int row = tile.origin.row + corner.row, col = tile.origin.col + corner.col;
    return {
        laid_out<Found::A>(window(tile.a, row, k, rows, 0)),
        {laid_out<Found::B>(window(tile.b[0], k, col, 0, cols)),
         laid_out<Found::B>(window(tile.b[kLast], k, col, 0, cols))}};
  }
};

template <typename Expected, typename Work>
STEELKIT_FUNC bool has_near_lines(const thread Work& tile) {
  bool all = lines_of<Expected::A>(tile.a).is_near();
  for (const auto b : tile.b) {
    all = all && lines_of<Expected::B>(b).is_near();
  }
  return all;
}

// sums += a b over `depth` steps, for each side. The strided path halves the step, to stay small.
template <
    typename Found, bool WholeSteps, typename T, int Rows, int Cols, int Sides, typename At,
    typename Prologue = NoPrologue>
STEELKIT_FUNC void add_block(
    thread Sums<T, Rows, Cols> (&sums)[Sides], thread At& at, int depth,
    MeasuredRows<Prologue> rows = {}) {
  using Step = Atom<T, Found::A, Found::B>;
  constexpr int SK = Found::A == Layout::Any ? 16 : 32;

  STEELKIT_ROLLED
  for (int left = depth; left > 0; left -= SK) {
    const bool whole = WholeSteps || left >= SK;
    Fragments<Step, Role::Left, Rows, SK> of_a;
    at.a.cols = left;
    of_a.load(at.a, whole);
    of_a.transform(rows.from(0, depth - left), whole);
    at.a = at.a.from(0, SK);
    STEELKIT_UNROLL
    for (int side = 0; side < Sides; ++side) {
      Fragments<Step, Role::Right, SK, Cols> of_b;
      at.b[side].rows = left;
      of_b.load(at.b[side], whole);
      at.b[side] = at.b[side].from(SK, 0);
      multiply_add(sums[side], of_a, of_b);
    }
  }
}

template <typename T, typename Shape, typename Expected, typename Whole>
struct FragmentLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      const Part part = Part::of(tile, worker);
      Accumulator sums = {};
      if constexpr (Wiring::Work::kImplicit) {
        accumulate(SpanBySpan(), sums, wiring, tile, part);
      } else if (has_near_lines<Expected>(tile)) {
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

  // In the place of Layouts: an Implicit operand may lie differently in each span.
  struct SpanBySpan {};

  // sums += this simdgroup's part of the tile. Every thread of the threadgroup must call it.
  template <typename Found, typename Wiring>
  static STEELKIT_FUNC void accumulate(
      Found found, thread Accumulator& sums, Wiring wiring, typename Wiring::Work tile, Part part) {
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      if constexpr (Wiring::kScaled) {
        // Scaling an operand would round it, so each span is summed apart.
        Accumulator apart = {};
        add_span(found, apart, tile, span, part);
        STEELKIT_UNROLL
        for (int i = 0; i < kSides * kValues; ++i) {
          sums.sides[i / kValues].values[i % kValues] +=
              span.scale * apart.sides[i / kValues].values[i % kValues];
        }
      } else {
        add_span(found, sums, tile, span, part);
      }
    }
  }

  // The whole tile decides, so that all of its simdgroups reach the same barriers.
  template <typename Work>
  static STEELKIT_FUNC void
  add_span(SpanBySpan, thread Accumulator& sums, Work tile, Span span, Part part) {
    const auto strided = StridedSpan<T, kSides>::of(tile, span);
    if (strided.exists && has_near_lines<Expected>(strided.tile)) {
      with_layouts<Expected>(strided.tile.a, strided.tile.b[0], [&](auto layouts) {
        add_span(layouts, sums, strided.tile, strided.tile.depth, part);
      });
    } else {
      add_span(Strided(), sums, tile, span, part);
    }
  }

  template <Layout A, Layout B, typename Work>
  static STEELKIT_FUNC void
  add_span(Layouts<A, B>, thread Accumulator& sums, Work tile, Span span, Part part) {
    using Found = Layouts<A, B>;
    using At = Windows<T, WindowOf<T, typename Work::A>, WindowOf<T, typename Work::B>>;
    At at = At::template of<Found>(tile, part.first, part.rows, part.cols, span.begin);
    each_block<Shape::BK>(span, [&](int, int depth) {
      if (part.rows > 0 && part.cols > 0) {
        add_block<Found, Whole::K, T, SM, SN, kSides>(sums.sides, at, Whole::K ? Shape::BK : depth);
      }
    });
  }
};

} // namespace nax
} // namespace steelkit
