// out = conv2d(x, w). Only the wiring is new: the loop and the epilogue are the kit's.
using namespace convolution;

using Shape = TileShape<BM, BN, BK, WM, WN>;
using Loop = MainLoop<T, Shape>;

const Wiring<T, Shape, Stride> wiring = {
    x, w, out, Sizes::of({x_shape, x_ndim}), Sizes::of({w_shape, w_ndim})};

threadgroup typename Loop::Storage storage;
const Worker worker = make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
Loop::run(wiring, TransformNone(), storage, worker);
