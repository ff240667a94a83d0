// The main loop for any Mac. It is gemm.metal's, for the tiles and spans of any wiring.
#include <steelkit/gemm/mainloop.h>

// The second argument names the layouts to be fast for: B is a weight, stored (N, K). The third
// promises no whole tiles along M, N or K, so every edge is checked.
template <typename T, typename Shape>
using MainLoop = steelkit::SteelLoop<
    T, Shape,
    steelkit::Layouts<steelkit::Layout::RowMajor, steelkit::Layout::ColumnMajor>,
    steelkit::Aligned<false, false, false>>;
