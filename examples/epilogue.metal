// out = epilogue(x w^T). A wiring lists the tiles, a main loop adds them up, an epilogue ends each.
#include <steelkit/kernels/fused.h>
using namespace steelkit;

using Shape = TileShape<BM, BN, BK, WM, WN>;
using Loop = MainLoop<T, Shape>;
using Matrix = Tensor<T, 0>; // with no batch axes

const Product<T, 0> product = {
    Batch<0>::of({x_shape, x_ndim}),
    Matrix::of(x, {x_shape, x_ndim}, {x_strides, x_ndim}),
    {Matrix::template of<true>(w, {w_shape, w_ndim}, {w_strides, w_ndim})}};
const Fused<Product<T, 0>, T, Shape, /* Band */ 4> wiring = {product, out};
const GeluResidual<T> epilogue = {
    {bias, bias_strides[bias_ndim - 1]},
    Matrix::of(residual, {residual_shape, residual_ndim}, {residual_strides, residual_ndim})};

threadgroup typename Loop::Storage storage;
const Worker worker = make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
Loop::run(wiring, epilogue, storage, worker);
