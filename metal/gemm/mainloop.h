// The steel layer: BlockLoader stages A and B in threadgroup memory, and BlockMMA multiplies them.
//
// There is one MMA body. Edges and layouts branch inside the loads, uniformly for the threadgroup.
//
// Layout: any strides. `Expected` names those to be fast for.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written. `Whole`
// drops the checks on the axes that it promises.
#pragma once

#include <steelkit/gemm/mma.h>

namespace steelkit {

template <typename T, typename Shape, typename Expected, typename Whole, typename Right = Dense>
struct SteelLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  // A weight stays (N, K) in threadgroup memory, so that its rows are copied as vectors.
  STEELKIT_CONST bool kTransposeB = Expected::B == Layout::ColumnMajor;

  using LoaderA = BlockLoader<T, Shape::BM, Shape::BK, kThreads, Advance::Right, Expected::A>;
  using LoaderB = metal::conditional_t<
      kTransposeB,
      typename Right::template Loader<
          T, Shape::BN, Shape::BK, kThreads, Advance::Right, Layout::RowMajor>,
      typename Right::template Loader<
          T, Shape::BK, Shape::BN, kThreads, Advance::Down, Expected::B>>;
  using MMA = BlockMMA<T, Shape, kTransposeB>;

  struct alignas(16) Storage {
    T a[LoaderA::kSize];
    T b[Shape::kSides * LoaderB::kSize];
  };

  static_assert(sizeof(Storage) <= 32768, "the padded A and B tiles exceed 32 KB: lower BK");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      const int rows = Whole::M ? Shape::BM : tile.rows;
      const int cols = Whole::N ? Shape::BN : tile.cols;

      MMA mma(worker.simdgroup, worker.lane);
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        LoaderA load_a(tile.a.from(tile.origin.row, span.begin), storage.a, worker.index());
        LoaderB load_b = loader_for(0, tile, span, storage, worker);
        LoaderB load_up = loader_for(Shape::kSides - 1, tile, span, storage, worker);

        for (int left = span.end - span.begin; left > 0; left -= Shape::BK) {
          const int depth = Whole::K ? Shape::BK : lesser(left, Shape::BK);
          metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
          load<Shape::BM, false>(load_a, rows, depth);
          load<Shape::BN, !kTransposeB>(load_b, cols, depth);
          if (Shape::kSides == 2) {
            load<Shape::BN, !kTransposeB>(load_up, cols, depth);
          }
          metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
          mma.mma(storage.a, storage.b, span.scale);
        }
      }

      if (rows == Shape::BM && cols == Shape::BN) {
        mma.store_result(tile.out, epilogue, tile.origin);
      } else {
        mma.store_result_safe(tile.out, rows, cols, epilogue, tile.origin);
      }
    }
  }

 private:
  template <typename Work>
  static STEELKIT_FUNC LoaderB loader_for(
      int side, const thread Work& tile, Span span, threadgroup Storage& storage, Worker worker) {
    const auto b = stored_from<kTransposeB>(tile.b[side], span.begin, tile.origin.col);
    return LoaderB(b, storage.b + side * LoaderB::kSize, worker.index());
  }

  // The next block: `extent` rows of A or columns of B, by `depth`.
  template <int Extent, bool DepthIsRows, typename Loader>
  static STEELKIT_FUNC void load(thread Loader& loader, int extent, int depth) {
    if (extent == Extent && depth == Shape::BK) {
      loader.load_unsafe();
    } else {
      loader.load_safe(DepthIsRows ? depth : extent, DepthIsRows ? extent : depth);
    }
    loader.next();
  }
};

} // namespace steelkit
