// convolution.metal as CUDA, where MLX passes shapes as arrays and the launch supplies the storage.
using Shape = steelkit::TileShape<BM, BN, BK, WM, WN>;
using Loop = MainLoop<T, Shape>;
using convolution::Sizes;

const convolution::Wiring<T, Shape, Stride, Padding> wiring = {
    x, w, out, Sizes::of({&x_shape[0], x_ndim}), Sizes::of({&w_shape[0], w_ndim})};

auto& storage = steelkit::shared_storage<typename Loop::Storage>();
const steelkit::Worker worker = steelkit::make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
Loop::run(wiring, steelkit::TransformNone(), storage, worker);
