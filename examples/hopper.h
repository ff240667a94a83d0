// The main loop for an NVIDIA Hopper GPU. It takes steel.h's place, and msl.h lets CUDA read Metal.
#include <steelkit/hopper/msl.h>
#include <steelkit/hopper/mainloop.h>

// The last argument turns TMA off: the loop's own threads copy the operands.
template <typename T, typename Shape>
using MainLoop = steelkit::hopper::PipelinedLoop<
    T, Shape,
    steelkit::Layouts<steelkit::Layout::RowMajor, steelkit::Layout::ColumnMajor>,
    false>;

// MLX writes the kernel's signature, so this is how it gets launch bounds. They fit a BM up to 64.
#undef __global__
#define __global__ __attribute__((global)) __launch_bounds__(256, 1)
