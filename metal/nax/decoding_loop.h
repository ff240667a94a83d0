// The nax layer's "decoded" loop, for a quantized B. The threadgroup decodes each block of B once,
// into threadgroup memory. Each simdgroup multiplies its columns of that, as a tensor, by fragments
// of A from device memory. Edges and K tails are filled with zeros.
//
// Layout: a block of B keeps the orientation that it is stored in.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <metal_tensor>
#include <steelkit/nax/fragments.h>
#include <steelkit/nax/part.h>
#include <steelkit/quant/loader.h>

namespace steelkit {
namespace nax {

template <typename T, typename Shape, typename Expected, typename Whole, typename Format>
struct DecodingLoop {
  using Part = SimdgroupPart<Shape, Whole>;

  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST bool kIsWeight = Expected::B == Layout::ColumnMajor;

  using Loader = metal::conditional_t<
      kIsWeight,
      QuantizedLoader<T, Format, Shape::BN, Shape::BK, kThreads, Advance::Right>,
      QuantizedLoader<T, Format, Shape::BK, Shape::BN, kThreads, Advance::Down>>;

  struct alignas(16) Storage {
    T b[kSides * Loader::kSize];
  };

  static_assert(sizeof(Storage) <= 32768, "the decoded blocks of B exceed 32 KB: lower BK");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      run_any_strides(wiring, wiring.tile(i), epilogue, storage, worker);
    }
  }

  // One tile. Every thread of the threadgroup must call it.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run_any_strides(
      Wiring wiring, typename Wiring::Work tile, Epilogue epilogue, threadgroup Storage& storage,
      Worker worker) {
    static_assert(!Wiring::kScaled, "a quantized product takes no scaled spans");
    const Part part = Part::of(tile, worker);
    Totals sums[kSides] = {};
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      Loader load_b = loader_for(0, tile, span, storage, worker);
      Loader load_up = loader_for(kSides - 1, tile, span, storage, worker);

      STEELKIT_ROLLED
      for (int k = span.begin; k < span.end; k += Shape::BK) {
        const int depth = Whole::K ? Shape::BK : lesser(span.end - k, Shape::BK);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        decode(load_b, depth, tile.cols);
        if (kSides == 2) {
          decode(load_up, depth, tile.cols);
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        if (part.rows > 0 && part.cols > 0) {
          const View<T> a = window(tile.a, tile.origin.row + part.first.row, k, part.rows, depth);
          add_block(sums, a, storage, part.first.col);
        }
      }
    }
    part.store(sums, tile, epilogue);
  }

 private:
  // One operation takes 32 x 32 of B, and as many rows of A as it can: each one reads B again.
  STEELKIT_CONST int kSide = 32;
  using Square = metal::extents<int, kSide, kSide>;
  using Piece = metal::tensor<threadgroup T, Square, metal::tensor_inline>;
  using Step = Atom<T, Layout::Any, Expected::B, Part::SM % 32 ? 16 : 32, kSide, Piece>;
  using Totals = Fragments<Step, Role::Sum, Part::SM, Part::SN>;

  template <typename Work>
  static STEELKIT_FUNC Loader loader_for(
      int side, const thread Work& tile, Span span, threadgroup Storage& storage, Worker worker) {
    const auto b = stored_from<kIsWeight>(tile.b[side], span.begin, tile.origin.col);
    return Loader(b, storage.b + side * Loader::kSize, worker.index());
  }

  static STEELKIT_FUNC void decode(thread Loader& loader, int depth, int cols) {
    if (depth == Shape::BK && (Whole::N || cols == Shape::BN)) {
      loader.load_unsafe();
    } else {
      loader.load_safe(kIsWeight ? cols : depth, kIsWeight ? depth : cols);
    }
    loader.next();
  }

  // sums += a times the decoded columns from `col` on, for each side.
  static STEELKIT_FUNC void
  add_block(thread Totals (&sums)[kSides], View<T> a, threadgroup Storage& storage, int col) {
    STEELKIT_ROLLED
    for (int k = 0; k < a.cols; k += kSide) {
      Fragments<Step, Role::Left, Part::SM, kSide> left;
      if (a.col_stride == 1 && a.rows >= Part::SM && (Whole::K || k + kSide <= a.cols)) {
        // The stride is spelled out so that adjacent slots merge into vector loads.
        left.load_unsafe({a.at(0, k), a.row_stride, 1, Part::SM, kSide});
      } else {
        left.load_safe(a.from(0, k));
      }
      STEELKIT_UNROLL
      for (int side = 0; side < kSides; ++side) {
        multiply_add_tensors(sums[side], left, [&](int n) {
          return piece(storage.b + side * Loader::kSize, k, col + n * kSide);
        });
      }
    }
  }

  static STEELKIT_FUNC Piece piece(threadgroup T* block, int k, int col) {
    const int offset = kIsWeight ? col * Loader::kStride + k : k * Loader::kStride + col;
    return Piece(block + offset, Square(), metal::array<int, 2>{1, Loader::kStride});
  }
};

} // namespace nax
} // namespace steelkit
