// The steel layer: BlockLoader stages A and B in threadgroup memory, and BlockMMA multiplies them.
//
// Strides are tested once for each tile. Those that the loaders are not fast for go to a second
// copy of the loop, so that the first holds none of their state in its registers.
//
// Layout: any strides. `Expected` names those to be fast for.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written. `Whole`
// drops the checks on the axes that it promises.
#pragma once

#include <steelkit/gemm/implicit_loader.h>
#include <steelkit/gemm/mma.h>

namespace steelkit {

// One tile's work. `Fast` promises that takes() holds for it.
template <typename T, typename Shape, typename Expected, typename Whole, typename Right, bool Fast>
struct SteelTile {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kLast = Shape::kSides - 1;

  // A weight stays (N, K) in threadgroup memory, so that its rows are copied as vectors.
  STEELKIT_CONST bool kTransposeB = Expected::B == Layout::ColumnMajor;

  using BlockA = BlockLoader<T, Shape::BM, Shape::BK, kThreads, Advance::Right, Expected::A, Fast>;
  using BlockB = metal::conditional_t<
      kTransposeB,
      typename Right::template Loader<
          T, Shape::BN, Shape::BK, kThreads, Advance::Right, Layout::RowMajor, Fast>,
      typename Right::template Loader<
          T, Shape::BK, Shape::BN, kThreads, Advance::Down, Expected::B, Fast>>;
  using MMA = BlockMMA<T, Shape, kTransposeB>;

  template <typename Work>
  static STEELKIT_FUNC bool takes(const thread Work& tile) {
    using LoaderA = typename LoaderFor<typename Work::A, BlockA>::Type;
    using LoaderB = typename LoaderFor<typename Work::B, BlockB>::Type;
    return LoaderA::takes(tile.a) && LoaderB::takes(b_from(tile, 0, tile.depth.begin)) &&
        LoaderB::takes(b_from(tile, kLast, tile.depth.begin));
  }

  // The tile's rows from `top` on.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(const thread Wiring& wiring, const thread typename Wiring::Work& tile, int top,
      Epilogue epilogue, threadgroup T* a, threadgroup T* b, Worker worker) {
    using LoaderA = typename LoaderFor<typename Wiring::Work::A, BlockA>::Type;
    using LoaderB = typename LoaderFor<typename Wiring::Work::B, BlockB>::Type;
    const int rows = Whole::M ? Shape::BM : lesser(tile.rows - top, Shape::BM);
    const int cols = Whole::N ? Shape::BN : tile.cols;
    const bool is_whole = rows == Shape::BM && cols == Shape::BN;

    MMA mma(worker.simdgroup, worker.lane);
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      LoaderA load_a(tile.a.from(tile.origin.row + top, span.begin), a, worker.index());
      LoaderB load_b(b_from(tile, 0, span.begin), b, worker.index());
      LoaderB load_up(b_from(tile, kLast, span.begin), b + kLast * LoaderB::kSize, worker.index());

      STEELKIT_ROLLED
      for (int left = span.end - span.begin; left > 0; left -= Shape::BK) {
        const int depth = Whole::K ? Shape::BK : lesser(left, Shape::BK);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        // One branch for all the loads, so that they are in flight together.
        if (is_whole && depth == Shape::BK) {
          load_a.load_unsafe();
          load_b.load_unsafe();
          if (kLast) {
            load_up.load_unsafe();
          }
        } else {
          load_a.load_safe(rows, depth);
          load_b.load_safe(kTransposeB ? cols : depth, kTransposeB ? depth : cols);
          if (kLast) {
            load_up.load_safe(kTransposeB ? cols : depth, kTransposeB ? depth : cols);
          }
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        mma.mma(a, b, span.scale);
        load_a.next();
        load_b.next();
        load_up.next();
      }
    }

    const Output<typename Wiring::Work::Result> out = {tile.out.at(top, 0), tile.out.row_stride};
    if constexpr (Reduces<Epilogue>::kValue) {
      mma.template reduce_rows<Whole>(rows, cols, epilogue, tile.origin.moved(top, 0));
    } else if (Fast && is_whole) {
      mma.store_result(out, epilogue, tile.origin);
    } else {
      mma.store_result_safe(out, rows, cols, epilogue, tile.origin.moved(top, 0));
    }
  }

 private:
  template <typename Work>
  static STEELKIT_FUNC auto b_from(const thread Work& tile, int side, int k) {
    return stored_from<kTransposeB>(tile.b[side], k, tile.origin.col);
  }
};

template <typename T, typename Shape, typename Expected, typename Whole, typename Right = Dense>
struct SteelLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  using Fast = SteelTile<T, Shape, Expected, Whole, Right, true>;

  struct alignas(16) Storage {
    T a[Fast::BlockA::kSize];
    T b[Shape::kSides * Fast::BlockB::kSize];
  };

  static_assert(sizeof(Storage) <= 32768, "the padded A and B tiles exceed 32 KB: lower BK");

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      if (Fast::takes(tile)) {
        if (HasShortTiles<Wiring>::kValue && tile.rows <= kStridedRows) {
          Short::run(wiring, tile, 0, epilogue, storage.a, storage.b, worker);
        } else {
          Fast::run(wiring, tile, 0, epilogue, storage.a, storage.b, worker);
        }
        continue;
      }
      STEELKIT_ROLLED
      for (int top = 0; top < tile.rows; top += kStridedRows) {
        Strided::run(wiring, tile, top, epilogue, storage.a, storage.b, worker);
      }
    }
  }

 private:
  // The second copy has more to keep, so it takes a tall tile in parts, with fewer sums.
  STEELKIT_CONST int kShortest = greater(8 * Shape::WM, kThreads / Shape::BK);
  STEELKIT_CONST bool kSplits = power_of_two_from(Shape::BM * Shape::BK) == Shape::BM * Shape::BK;
  STEELKIT_CONST int kStridedRows =
      kSplits ? lesser(Shape::BM, greater(kShortest, Shape::BM / 2)) : Shape::BM;

  using Part = TileShape<kStridedRows, Shape::BN, Shape::BK, Shape::WM, Shape::WN, Shape::kSides>;
  using Short = SteelTile<T, Part, Expected, Whole, Right, true>;
  using Strided = SteelTile<T, Part, Expected, Whole, Right, false>;
};

} // namespace steelkit
