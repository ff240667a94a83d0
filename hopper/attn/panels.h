// How attention's operands lie in shared memory: a line for each query or key, cut into panels of
// 64 columns. wgmma reads one block both ways: across its lines for scores, and down them for sums.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/hopper/slab.h>

namespace steelkit::hopper {

STEELKIT_FUNC constexpr int rounded_up(int n, int unit) {
  return ceil_div(n, unit) * unit;
}

// A block starts on a multiple of 1024 bytes. `Room` is the columns that are set aside for it.
template <int Lines, int Dim, int Room = Dim>
struct Panels {
  STEELKIT_CONST int kLines = Lines;
  STEELKIT_CONST int kDim = Dim;
  STEELKIT_CONST int kWidth = 64; // with kLines, TMA's box
  STEELKIT_CONST int kCount = ceil_div(Dim, kWidth);
  STEELKIT_CONST int kPanelBytes = Lines * 2 * kWidth;
  STEELKIT_CONST int kBytes = ceil_div(Room, kWidth) * kPanelBytes;

  static_assert(Lines % 16 == 0 && Lines <= 256, "BM and BN must be multiples of 16, up to 256");

  static STEELKIT_FUNC uint address(uint block, uint line, uint col) {
    const uint panel = block + col / kWidth * kPanelBytes;
    return Layout::swizzled(panel + Layout::offset(line, col % kWidth));
  }

  // Descriptors count in 16 bytes. `block` may be moved on by whole panels, or by eight lines.
  static STEELKIT_FUNC uint start(uint block, int line = 0, int col = 0) {
    return (block + col / kWidth * kPanelBytes + Layout::offset(line, 0)) / 16 & 0x3FFF;
  }

  // Sixteen columns from `col`, of every line.
  static STEELKIT_FUNC ulong across(uint start, int col) {
    return Layout::descriptor(start + col / kWidth * kPanelBytes / 16, col % kWidth);
  }

  // Sixteen lines from `line`, of every panel.
  static STEELKIT_FUNC ulong down(uint start, int line) {
    return Layout::descriptor(start + Layout::offset(line, 0) / 16 + (kPanelBytes / 16 << 16), 0);
  }

 private:
  using Layout = Slab<64, true>;
};

} // namespace steelkit::hopper
