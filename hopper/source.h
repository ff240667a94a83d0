// An epilogue's source: an operand with an element for every result, such as a residual.
//
// Read element by element, it would keep the tensor cores waiting for several trips to device
// memory. So the producer prefetches it, and addends.h copies it in whole lines.
//
// Layout: any strides. Only contiguous rows are prefetched.
// Bounds: nothing outside the tile is prefetched.
#pragma once

#include <steelkit/hopper/wgmma.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit::hopper {

// D = function(A B, C), where `Function` has apply(y, c, at).
template <typename C, int Axes, typename Function>
struct TransformWithSource {
  Tensor<C, Axes> source;
  Function function;

  STEELKIT_FUNC float apply(float y, Position<Axes> at) const {
    return function.apply(y, float(source.get(at)), at);
  }

  STEELKIT_FUNC View<C> from(Position<Axes> at) const {
    return source.matrix(at.batch).from(at.row, at.col);
  }
};

// With each of a tile's last blocks, a producer warp brings one consumer warp's rows into L2.
template <typename Epilogue, typename Work>
STEELKIT_FUNC void prefetch_source(const Epilogue&, const Work&, int, int) {}

template <typename First, typename C, int Axes, typename Function, typename Work>
STEELKIT_FUNC void prefetch_source(
    const TransformChain<First, TransformWithSource<C, Axes, Function>>& chain, const Work& tile,
    int blocks_left, int lane) {
  constexpr int kLine = 128 / sizeof(C);
  const int row = blocks_left * kWarpRows + lane / 2;
  if (row < tile.rows && chain.second.source.first.col_stride == 1) {
    const C* start = chain.second.from(tile.origin.moved(row, 0)).data;
    STEELKIT_ROLLED
    for (int col = lane % 2 * kLine; col < tile.cols; col += 2 * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(start + col));
    }
  }
}

} // namespace steelkit::hopper
