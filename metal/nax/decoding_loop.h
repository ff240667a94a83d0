// The nax layer's "decoded" loop, for a quantized B. The threadgroup decodes each block of B once,
// into threadgroup memory. Each simdgroup multiplies its columns of that, as a tensor, by fragments
// of A from device memory. Edges and K tails are filled with zeros. With a prologue, A's block goes
// through threadgroup memory too, so that each element is changed once.
//
// Layout: a block of B keeps the orientation that it is stored in.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <metal_tensor>
#include <steelkit/gemm/prologues.h>
#include <steelkit/nax/fragments.h>
#include <steelkit/nax/part.h>
#include <steelkit/quant/loader.h>

namespace steelkit {
namespace nax {

template <
    typename T, typename Shape, typename Expected, typename Whole, typename Format,
    typename Prologue = NoPrologue>
struct DecodingLoop {
  using Part = SimdgroupPart<Shape, Whole>;

  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST bool kIsWeight = Expected::B == Layout::ColumnMajor;

  template <bool Fast>
  using Loader = metal::conditional_t<
      kIsWeight,
      QuantizedLoader<T, Format, Shape::BN, Shape::BK, kThreads, Advance::Right, Fast>,
      QuantizedLoader<T, Format, Shape::BK, Shape::BN, kThreads, Advance::Down, Fast>>;

  STEELKIT_CONST int kBlockSize = Loader<true>::kSize;
  STEELKIT_CONST int kStride = Loader<true>::kStride;

  STEELKIT_CONST bool kStagesA = HasPrologue<Prologue>::kValue;
  STEELKIT_CONST int kStrideA = Shape::BK + 16 / sizeof(T);

  // A's block follows those of B.
  struct alignas(16) Blocks {
    T b[kSides * kBlockSize + kStagesA * Shape::BM * kStrideA];
  };
  using Storage = WithFactors<Blocks, Prologue, Shape::BM>;

  static_assert(sizeof(Storage) <= 32768, "the decoded blocks of B exceed 32 KB: lower BK");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker,
      Prologue prologue = {}) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      run_any_strides(wiring, wiring.tile(i), epilogue, storage, worker, prologue);
    }
  }

  // One tile. Every thread of the threadgroup must call it.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run_any_strides(
      Wiring wiring, typename Wiring::Work tile, Epilogue epilogue, threadgroup Storage& storage,
      Worker worker, Prologue prologue = {}) {
    static_assert(!Wiring::kScaled, "a quantized product takes no scaled spans");
    const Rows rows = measured<kThreads>(prologue, tile, storage, worker);
    if (tile.a.is_near() && tile.b[0].is_near() && tile.b[kSides - 1].is_near()) {
      run_tile<true>(wiring, tile, rows, epilogue, storage, worker);
    } else {
      run_tile<false>(wiring, tile, rows, epilogue, storage, worker);
    }
  }

 private:
  // One operation takes 32 x 32 of B, and as many rows of A as it can: each one reads B again.
  STEELKIT_CONST int kSide = 32;
  using Rows = MeasuredRows<Prologue>;
  using Square = metal::extents<int, kSide, kSide>;
  using Piece = metal::tensor<threadgroup T, Square, metal::tensor_inline>;

  // Strides are tested once, so that the `Fast` copy of the loop holds nothing for the others.
  template <bool Fast, typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run_tile(
      Wiring wiring, typename Wiring::Work tile, Rows rows, Epilogue epilogue,
      threadgroup Storage& storage, Worker worker) {
    constexpr Layout kOfA = Fast ? Layout::RowMajor : Layout::Any;
    using Step = Atom<T, kOfA, Expected::B, Part::SM % 32 ? 16 : 32, kSide, Piece>;
    const Part part = Part::of(tile, worker);
    Fragments<Step, Role::Sum, Part::SM, Part::SN> sums[kSides] = {};
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      Loader<Fast> load_b = loader_for<Fast>(0, tile, span, storage, worker);
      Loader<Fast> load_up = loader_for<Fast>(kSides - 1, tile, span, storage, worker);
      const int row = tile.origin.row + part.first.row;
      View<T> a = laid_out<kOfA>(window(tile.a, row, span.begin, part.rows, span.end - span.begin));

      STEELKIT_ROLLED
      for (; a.cols > 0; a = a.from(0, Shape::BK)) {
        const int depth = Whole::K ? Shape::BK : lesser(a.cols, Shape::BK);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        decode(load_b, depth, tile.cols);
        if (kSides == 2) {
          decode(load_up, depth, tile.cols);
        }
        if constexpr (kStagesA) {
          stage<Fast>(tile, rows, span.end - a.cols, depth, storage, worker);
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        if (part.rows > 0 && part.cols > 0) {
          add_block<Step>(sums, a, depth, storage, part.first);
        }
      }
    }
    part.store(sums, tile, epilogue);
  }

  template <bool Fast, typename Work>
  static STEELKIT_FUNC Loader<Fast> loader_for(
      int side, const thread Work& tile, Span span, threadgroup Storage& storage, Worker worker) {
    const auto b = stored_from<kIsWeight>(tile.b[side], span.begin, tile.origin.col);
    return Loader<Fast>(b, storage.own.b + side * kBlockSize, worker.index());
  }

  template <typename Decoder>
  static STEELKIT_FUNC void decode(thread Decoder& loader, int depth, int cols) {
    if (depth == Shape::BK && (Whole::N || cols == Shape::BN)) {
      loader.load_unsafe();
    } else {
      loader.load_safe(kIsWeight ? cols : depth, kIsWeight ? depth : cols);
    }
    loader.next();
  }

  static STEELKIT_FUNC threadgroup T* staged(threadgroup Storage& storage, int row, int col) {
    return storage.own.b + (kSides * kBlockSize + row * kStrideA + col);
  }

  // The block of A' from step `k`. A quantized line is whole eights, so a run is inside or outside.
  template <bool Fast, typename Work>
  static STEELKIT_FUNC void stage(
      const thread Work& tile, Rows rows, int k, int depth, threadgroup Storage& storage,
      Worker worker) {
    constexpr uint kAcross = Shape::BK / 8, kRuns = Shape::BM * kAcross;
    STEELKIT_UNROLL
    for (uint first = 0; first < kRuns; first += kThreads) {
      const uint i = first + worker.index();
      const int row = i / kAcross, col = i % kAcross * 8;
      if (kRuns % kThreads == 0 || i < kRuns) {
        Run<T, 8> run = {};
        if (Whole::K || col < depth) {
          const int top = tile.origin.row, line = top + lesser(row, tile.rows - 1);
          run = Fast ? tile.a.near(top).template run<8>(row, k + col)
                     : tile.a.template gathered<8>(line, k + col);
          run = rows.values(run, row, k + col);
        }
        *reinterpret_cast<threadgroup Run<T, 8>*>(staged(storage, row, col)) = run;
      }
    }
  }

  // sums += the part's rows of A times its decoded columns, for each side.
  template <typename Step, typename Totals>
  static STEELKIT_FUNC void add_block(
      thread Totals (&sums)[kSides], View<T> a, int depth, threadgroup Storage& storage,
      GridCell first) {
    STEELKIT_ROLLED
    for (int k = 0; k < depth; k += kSide) {
      Fragments<Step, Role::Left, Part::SM, kSide> left;
      if constexpr (kStagesA) {
        left.fill([&](int row, int col) { return *staged(storage, first.row + row, k + col); });
      } else {
        left.load(a.from(0, k), Whole::K || k + kSide <= depth);
      }
      STEELKIT_UNROLL
      for (int side = 0; side < kSides; ++side) {
        multiply_add_tensors(sums[side], left, [&](int n) {
          return piece(storage.own.b + side * kBlockSize, k, first.col + n * kSide);
        });
      }
    }
  }

  static STEELKIT_FUNC Piece piece(threadgroup T* block, int k, int col) {
    const int offset = kIsWeight ? col * kStride + k : k * kStride + col;
    return Piece(block + offset, Square(), metal::array<int, 2>{1, kStride});
  }
};

} // namespace nax
} // namespace steelkit
