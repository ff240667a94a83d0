// An unused slot of a cache may hold NaN, and P = 0 would not cancel that. So before P V, the
// consumers zero the rows of V whose keys are masked for all of the tile's queries.
#pragma once

#include <steelkit/hopper/attn/shared_tile.h>

namespace steelkit::hopper {

// `Tile` is V's SharedTile. All the `Warps` consumer warps must call zero() together.
template <typename Tile, int Warps>
struct MaskedValues {
  static_assert(Tile::kLines <= 128, "BN must be at most 128, for a lane's keys to fit a word");

  uint visible[Warps][4]; // a bit for each key, shared by the lanes that have the same columns

  // The bit that stands for a lane's ith score.
  static STEELKIT_FUNC constexpr uint bit(int i) { return 1u << (i / 4 * 2 + i % 2); }

  STEELKIT_FUNC void zero(uint smem, uint own, int warp, int lane) {
    STEELKIT_UNROLL
    for (int apart = 4; apart < kLanes; apart *= 2) {
      own |= __shfl_xor_sync(~0u, own, apart);
    }
    if (lane < 4) {
      visible[warp][lane] = own;
    }
    barrier();
    if (const int row = warp * kLanes + lane; row < Tile::kLines) {
      uint all = 0;
      STEELKIT_UNROLL
      for (int each = 0; each < Warps; ++each) {
        all |= visible[each][row % 8 / 2];
      }
      if (!(all & bit(row / 8 * 4 + row % 2))) {
        STEELKIT_ROLLED
        for (int col = 0; col < Tile::kDim; col += 8) {
          const uint at = Tile::address(smem, row, col);
          asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(at) : "memory");
        }
        fence_async_proxy();
      }
    }
    barrier();
  }

 private:
  static STEELKIT_FUNC void barrier() {
    asm volatile("bar.sync 2, %0;" ::"n"(Warps * kLanes) : "memory");
  }
};

} // namespace steelkit::hopper
