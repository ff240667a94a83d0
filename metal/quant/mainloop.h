// The steel layer for quantized weights: the same main loop, with B's loader replaced.
//
// Layout: the weight is as in quant/tensor.h.
// Bounds: as in gemm/mainloop.h.
#pragma once

#include <steelkit/gemm/mainloop.h>
#include <steelkit/quant/loader.h>

namespace steelkit {

template <typename Format>
struct Decoded {
  template <typename T, int Rows, int Cols, int Threads, Advance Step, Layout, bool Fast>
  using Loader = QuantizedLoader<T, Format, Rows, Cols, Threads, Step, Fast>;
};

template <typename T, typename Shape, typename Expected, typename Whole, typename Format>
using QuantizedSteelLoop = SteelLoop<T, Shape, Expected, Whole, Decoded<Format>>;

} // namespace steelkit
