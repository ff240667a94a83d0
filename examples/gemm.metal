// out = a b, for an (M, K) and a (K, N) of any sizes and strides. A threadgroup computes one tile.
#include <steelkit/gemm/loader.h>
#include <steelkit/gemm/mma.h>
using namespace steelkit;

using Shape = TileShape<BM, BN, BK, WM, WN>;
using LoaderA = BlockLoader<T, BM, BK, Shape::kThreads, Advance::Right, Layout::Any>;
using LoaderB = BlockLoader<T, BK, BN, Shape::kThreads, Advance::Down, Layout::Any>;

const View<T> A = Tensor<T, 0>::of(a, {a_shape, a_ndim}, {a_strides, a_ndim}).first;
const View<T> B = Tensor<T, 0>::of(b, {b_shape, b_ndim}, {b_strides, b_ndim}).first;

// The tile's corner, and how much of the tile lies inside the result.
const int row = threadgroup_position_in_grid.y * BM;
const int col = threadgroup_position_in_grid.x * BN;
const int rows = lesser(BM, A.rows - row);
const int cols = lesser(BN, B.cols - col);

threadgroup T a_tile[LoaderA::kSize];
threadgroup T b_tile[LoaderB::kSize];
LoaderA load_a(A.from(row, 0), a_tile, thread_index_in_threadgroup);
LoaderB load_b(B.from(0, col), b_tile, thread_index_in_threadgroup);
BlockMMA<T, Shape> mma(simdgroup_index_in_threadgroup, thread_index_in_simdgroup);

for (int k = 0; k < A.cols; k += BK) {
  const int depth = lesser(BK, A.cols - k);
  threadgroup_barrier(mem_flags::mem_threadgroup); // the last blocks have been read
  if (rows == BM && cols == BN && depth == BK) {
    load_a.load_unsafe();
    load_b.load_unsafe();
  } else {
    load_a.load_safe(rows, depth);
    load_b.load_safe(depth, cols);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup); // these have been written
  mma.mma(a_tile, b_tile);
  load_a.next();
  load_b.next();
}
mma.store_result_safe(Output<T>{out + long(row) * B.cols + col, B.cols}, rows, cols);
