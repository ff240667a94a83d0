// ImplicitLoader: a BlockLoader for an Implicit matrix. As far as the strided block at the source's
// corner reaches, BlockLoader does the copying. Beyond that, each element is looked up by itself.
//
// Layout: BlockLoader's.
// Bounds: load_unsafe reads the whole block; load_safe reads only the given corner of it.
#pragma once

#include <steelkit/core/implicit.h>
#include <steelkit/gemm/loader.h>

namespace steelkit {

template <typename T, typename Map, int Rows, int Cols, int Threads, Advance Step, Layout Source>
struct ImplicitLoader {
  using Strided = BlockLoader<T, Rows, Cols, Threads, Step, Source, true>;
  STEELKIT_CONST int kStride = Strided::kStride;
  STEELKIT_CONST int kSize = Strided::kSize;

  static STEELKIT_FUNC bool takes(Implicit<T, Map>) { return true; }

  STEELKIT_FUNC ImplicitLoader(Implicit<T, Map> source, threadgroup T* tile, int index) thread
      : source(source), block(source.block()), strided(block, tile, index), tile(tile),
        index(index) {
    block.rows = block.data && Strided::takes(block) ? block.rows : 0;
  }

  STEELKIT_FUNC void load_unsafe() const thread {
    is_strided(Rows, Cols) ? strided.load_unsafe() : load_elements(Rows, Cols);
  }

  // Elements outside the block's first `rows` x `cols` become zero.
  STEELKIT_FUNC void load_safe(int rows, int cols) const thread {
    is_strided(rows, cols) ? strided.load_safe(rows, cols) : load_elements(rows, cols);
  }

  STEELKIT_FUNC void next() thread {
    top += Step == Advance::Down ? Rows : 0;
    left += Step == Advance::Right ? Cols : 0;
    strided.next();
  }

 private:
  Implicit<T, Map> source;
  View<T> block;
  Strided strided;
  threadgroup T* tile;
  uint index;
  int top = 0; // how far next() has moved
  int left = 0;

  STEELKIT_FUNC bool is_strided(int rows, int cols) const thread {
    return top <= block.rows - rows && left <= block.cols - cols;
  }

  STEELKIT_FUNC void load_elements(int rows, int cols) const thread {
    STEELKIT_ROLLED
    for (uint i = index; i < Rows * Cols; i += Threads) {
      const int row = i / Cols, col = i % Cols;
      const bool inside = row < rows && col < cols;
      tile[row * kStride + col] = inside ? source.value(top + row, left + col) : T(0);
    }
  }
};

// `Loader`, or what stands in for it when the matrix is Implicit.
template <typename Matrix, typename Loader>
struct LoaderFor {
  using Type = Loader;
};

template <
    typename T, typename Map, int Rows, int Cols, int Threads, Advance Step, Layout Source,
    bool Fast>
struct LoaderFor<Implicit<T, Map>, BlockLoader<T, Rows, Cols, Threads, Step, Source, Fast>> {
  using Type = ImplicitLoader<T, Map, Rows, Cols, Threads, Step, Source>;
};

} // namespace steelkit
