// out = rms_norm(x, scale) w^T, for a 4-bit w. This is gemm.metal, with both operands changed on
// their way to threadgroup memory: x by a prologue, and w by the loader that decodes it.
#include <steelkit/gemm/mma.h>
#include <steelkit/gemm/prologues.h>
#include <steelkit/quant/loader.h>
using namespace steelkit;

using Shape = TileShape<BM, BN, BK, WM, WN>;
using Format = Affine<T, /* bits */ 4, /* group size */ 64>;
using Weights = QuantizedTensor<Format, /* batch axes */ 0, /* stored (N, K) */ true>;
// The last argument promises contiguous lines, which MLX has seen to.
using LoaderW = QuantizedLoader<T, Format, BN, BK, Shape::kThreads, Advance::Right, true>;

const View<T> X = Tensor<T, 0>::of(x, {x_shape, x_ndim}, {x_strides, x_ndim}).first;
const Weights W = Weights::of(
    w, {w_shape, w_ndim}, {w_strides, w_ndim},
    scales, {scales_strides, scales_ndim}, biases, {biases_strides, biases_ndim});
const int N = W.cols();

const int row = threadgroup_position_in_grid.y * BM;
const int col = threadgroup_position_in_grid.x * BN;
const int rows = lesser(BM, X.rows - row);
const int cols = lesser(BN, N - col);
const Worker worker = make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

// A first pass sums each row's squares. Any type with RmsNorm's three functions would do here.
threadgroup float factors[BM];
const RmsNorm<T> norm = {eps, scale};
const auto normalized = MeasuredRows<RmsNorm<T>>::template of<Shape::kThreads>(
    norm, X.from(row, 0), rows, factors, worker);

threadgroup T x_tile[BM * padded<T>(BK)];
threadgroup T w_tile[LoaderW::kSize];
LoaderW load_w(W.matrix({}).from(col, 0), w_tile, worker.index());
BlockMMA<T, Shape, /* B is transposed */ true> mma(worker.simdgroup, worker.lane);

// K is a whole number of groups, and so of blocks.
for (int k = 0; k < X.cols; k += BK) {
  threadgroup_barrier(mem_flags::mem_threadgroup); // the last blocks have been read
  for (int i = worker.index(); i < BM * BK; i += Shape::kThreads) {
    const int r = i / BK, c = i % BK;
    x_tile[r * padded<T>(BK) + c] =
        r < rows ? normalized.value(*X.at(row + r, k + c), r, k + c) : T(0);
  }
  if (cols == BN) {
    load_w.load_unsafe();
  } else {
    load_w.load_safe(cols, BK);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // these have been written
  mma.mma(x_tile, w_tile);
  load_w.next();
}
mma.store_result_safe(Output<T>{out + long(row) * N + col, N}, rows, cols);
