// The nax layer's "whole_tile" loop: all simdgroups run one BM x BN operation together, and it
// reads device memory itself.
//
// Each K block gets fresh tensors, whose extents stop at the tile's edge and the span's end. A
// tensor's own offsets, which wrap at 2 GiB, then stay small.
//
// Layout: the sums' is unspecified, so the cooperative tensor is asked for each one's place.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <metal_tensor>
#include <steelkit/nax/fragment_loop.h>

namespace steelkit {
namespace nax {

// Larger row strides are reported to give wrong results on macOS 26.3.
STEELKIT_CONST int kMaxTensorStride = 65535;

// Whether a tensor can describe these lines: contiguous, in order, apart, and not too far apart.
template <typename T>
STEELKIT_FUNC bool is_tensor(View<T> lines) {
  const bool apart = lines.cols <= lines.row_stride;
  const bool near = lines.row_stride <= kMaxTensorStride;
  return lines.col_stride == 1 && apart && near;
}

// `view`, laid out as L, with the extents that are known at compile time in its type.
template <Layout L, size_t Rows, size_t Cols, typename T>
STEELKIT_FUNC auto as_tensor(View<T> view) {
  using Sizes = metal::dextents<int, 2>;
  constexpr bool kByColumns = L == Layout::ColumnMajor;
  const View<T> lines = view.transposed_if(kByColumns);
  // matmul2d takes no const elements, even to read them.
  metal::tensor<device T, Sizes, metal::tensor_inline> whole(
      (device T*)lines.data,
      Sizes(lines.cols, lines.rows),
      metal::array<int, 2>{1, int(lines.row_stride)});
  return whole.template slice<kByColumns ? Rows : Cols, kByColumns ? Cols : Rows>(0, 0);
}

// How the loop makes tensors of B. block_scaled_loop.h has the alternative.
template <typename T>
struct DenseTensors {
  using Matrix = View<T>;

  template <Layout L>
  static STEELKIT_FUNC bool takes(Matrix b, int) {
    return is_tensor(lines_of<L>(b));
  }

  template <Layout L, size_t Depth, size_t Cols>
  static STEELKIT_FUNC auto block(Matrix b, int k, int col, int depth, int cols) {
    return as_tensor<L, Depth, Cols>(window(b, k, col, depth, cols));
  }
};

// `Fallback` runs the tiles that tensors cannot describe.
template <
    typename T, typename Shape, typename Expected, typename Whole, typename Right = DenseTensors<T>,
    typename Fallback = FragmentLoop<T, Shape, Expected, Whole>>
struct TileLoop {
  using Storage = typename Fallback::Storage;

  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      if (is_tensor(lines_of<Expected::A>(tile.a)) &&
          Right::template takes<Expected::B>(tile.b[0], tile.origin.col) &&
          Right::template takes<Expected::B>(tile.b[kSides - 1], tile.origin.col)) {
        with_layouts<Expected>(tile.a, tile.b[0], [&](auto layouts) {
          // Tensors cannot form an array. With one side, the compiler drops the second.
          auto sums = destination(layouts);
          auto up = destination(layouts);
          each(sums, [&](int slot, GridCell) { sums[slot] = up[slot] = 0; });
          accumulate(layouts, sums, up, wiring, tile);
          each(sums, [&](int slot, GridCell at) {
            write_result<Whole, kSides>(tile, epilogue, at, sums[slot], up[slot]);
          });
        });
      } else {
        Fallback::run_any_strides(wiring, tile, epilogue, storage, worker);
      }
    }
  }

  // A cooperative tensor for the tile's sums. Its type depends on the operands' layouts.
  template <typename Found>
  static STEELKIT_FUNC auto destination(Found) {
    using A = decltype(as_tensor<Found::A, Shape::BM, kDepth>(View<T>()));
    using B = decltype(Right::template block<Found::B, kDepth, Shape::BN>({}, 0, 0, 0, 0));
    return op<Found>().template get_destination_cooperative_tensor<A, B, float>();
  }

  // Calls visit(slot, cell) for each of this thread's sums.
  template <typename Cooperative, typename Visit>
  static STEELKIT_FUNC void each(const thread Cooperative& sums, Visit visit) {
    STEELKIT_UNROLL
    for (ushort slot = 0; slot < sums.get_capacity(); ++slot) {
      if (sums.is_valid_element(slot)) {
        visit(slot, cell_of<Layout::RowMajor>(sums, slot));
      }
    }
  }

  // sums += the tile's product, and `up` a gated one's second. Every thread must call it.
  template <typename Found, typename Cooperative, typename Wiring>
  static STEELKIT_FUNC void accumulate(
      Found, thread Cooperative& sums, thread Cooperative& up, Wiring wiring,
      typename Wiring::Work tile) {
    static_assert(kSides == 1 || !Wiring::kScaled, "a gated product takes no scaled spans");
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      each_block<Shape::BK>(span, [&](int k, int depth) {
        // Scaling an operand would round it, so a scaled span is summed apart, in `up`.
        add_side<Found>(Wiring::kScaled ? up : sums, tile, 0, k, depth);
        if (kSides == 2) {
          add_side<Found>(up, tile, kSides - 1, k, depth);
        }
      });
      if (Wiring::kScaled) {
        each(sums, [&](int slot, GridCell) {
          sums[slot] += span.scale * up[slot];
          up[slot] = 0;
        });
      }
    }
  }

 private:
  // A static k would read past the end of a short block.
  STEELKIT_CONST size_t kDepth = Whole::K ? Shape::BK : metal::dynamic_extent;

  template <typename Found>
  static STEELKIT_FUNC auto op() {
    constexpr auto kShape = descriptor(Shape::BM, Shape::BN, int(kDepth), Found::A, Found::B);
    return mpp::tensor_ops::matmul2d<kShape, metal::execution_simdgroups<Shape::WM * Shape::WN>>();
  }

  template <typename Found, typename Cooperative, typename Work>
  static STEELKIT_FUNC void
  add_side(thread Cooperative& sums, Work tile, int side, int k, int depth) {
    if ((Whole::M || tile.rows == Shape::BM) && (Whole::N || tile.cols == Shape::BN)) {
      add_block<Found, Shape::BM, Shape::BN>(sums, tile, side, k, depth);
    } else {
      add_block<Found, metal::dynamic_extent, metal::dynamic_extent>(sums, tile, side, k, depth);
    }
  }

  // Static extents spare the operation its edge checks.
  template <typename Found, size_t Rows, size_t Cols, typename Cooperative, typename Work>
  static STEELKIT_FUNC void
  add_block(thread Cooperative& sums, Work tile, int side, int k, int depth) {
    const View<T> a = window(tile.a, tile.origin.row, k, tile.rows, depth);
    auto left = as_tensor<Found::A, Rows, kDepth>(a);
    auto right = Right::template block<Found::B, kDepth, Cols>(
        tile.b[side], k, tile.origin.col, depth, tile.cols);
    op<Found>().run(left, right, sums);
  }
};

} // namespace nax
} // namespace steelkit
