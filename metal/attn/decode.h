// The steel layer's loop for a few queries over many keys. The wiring packs a group's heads into
// one tile, and the tile's height decides how they are multiplied.
//
// Layout: mainloop.h's from eight rows on, and vector.h's below that.
// Bounds: as theirs.
#pragma once

#include <steelkit/attn/mainloop.h>
#include <steelkit/attn/vector.h>

namespace steelkit {
namespace attn {

template <typename Wiring>
using DecodeLoop = metal::conditional_t<
    (Wiring::Shape::BM < Fragment::kSize), VectorLoop<Wiring>, SteelLoop<Wiring>>;

} // namespace attn
} // namespace steelkit
