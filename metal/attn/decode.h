// The steel layer's loop for a few queries over many keys.
#pragma once

#include <steelkit/attn/mainloop.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
using DecodeLoop = SteelLoop<Wiring>;

} // namespace attn
} // namespace steelkit
