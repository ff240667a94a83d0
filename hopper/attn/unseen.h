// An unused slot of a cache may hold NaN, which a weight of zero would not hide. So before a block
// of values is multiplied, the consumers zero the lines that none of the tile's rows sees.
#pragma once

#include <steelkit/hopper/attn/panels.h>

namespace steelkit::hopper {

// `Block` is the values' Panels. All the `Warps` consumer warps must call clear() together.
template <typename Block, int Warps>
struct UnseenLines {
  static_assert(Block::kLines <= 128, "BN must be at most 128, for a lane's keys to fit a word");

  uint seen[Warps][4]; // by the lanes of a warp that have the same columns

  // The bit that stands for a lane's ith score.
  static STEELKIT_FUNC constexpr uint bit(int i) { return 1u << (i / 4 * 2 + i % 2); }

  STEELKIT_FUNC void clear(uint block, uint own, int warp, int lane) {
    STEELKIT_UNROLL
    for (int apart = 4; apart < kLanes; apart *= 2) {
      own |= __shfl_xor_sync(~0u, own, apart);
    }
    if (lane < 4) {
      seen[warp][lane] = own;
    }
    barrier();
    if (const int line = warp * kLanes + lane; line < Block::kLines) {
      uint all = 0;
      STEELKIT_UNROLL
      for (int each = 0; each < Warps; ++each) {
        all |= seen[each][line % 8 / 2];
      }
      if (!(all & bit(line / 8 * 4 + line % 2))) {
        STEELKIT_ROLLED
        for (int col = 0; col < Block::kDim; col += 8) {
          const uint at = Block::address(block, line, col);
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
