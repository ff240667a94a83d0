// The log-sum-exp of every BN / WN columns of x w^T. The product itself is never stored.
#include <steelkit/kernels/fused.h>
using namespace steelkit;

using Shape = TileShape<BM, BN, BK, WM, WN>;
using Loop = MainLoop<T, Shape>;
using Matrix = Tensor<T, 0>;

const Product<T, 0> product = {
    Batch<0>::of({x_shape, x_ndim}),
    Matrix::of(x, {x_shape, x_ndim}, {x_strides, x_ndim}),
    {Matrix::template of<true>(w, {w_shape, w_ndim}, {w_strides, w_ndim})}};
// Under a reducing epilogue, a loop writes nothing to the wiring's result.
const Fused<Product<T, 0>, float, Shape, /* Band */ 4> wiring = {product, parts};
// Any other epilogue can take TransformNone's place, and is applied first.
const ReduceRows<TransformNone, PartLogSumExp> epilogue = {
    {}, {{parts, ceil_div(product.N(), BN / WN)}}};

threadgroup typename Loop::Storage storage;
const Worker worker = make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
Loop::run(wiring, epilogue, storage, worker);
