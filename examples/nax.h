// The main loop for an M5's neural accelerators. It takes steel.h's place, and its arguments.
#include <steelkit/nax/fragment_loop.h>

template <typename T, typename Shape>
using MainLoop = steelkit::nax::FragmentLoop<
    T, Shape,
    steelkit::Layouts<steelkit::Layout::RowMajor, steelkit::Layout::ColumnMajor>,
    steelkit::Aligned<false, false, false>>;
