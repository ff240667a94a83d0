// A tile of Q, K, V or dO in shared memory. Its rows are cut into swizzled panels of 64 columns.
// wgmma can read the same tile K-major, as in Q K^T, and MN-major, as in P V.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/hopper/slab.h>

namespace steelkit::hopper {

STEELKIT_FUNC constexpr int rounded_up(int n, int unit) {
  return ceil_div(n, unit) * unit;
}

// `smem`, a tile's address, is a multiple of 1024. The tile takes the space of `PaddedDim` columns.
template <int Rows, int Dim, int PaddedDim = Dim>
struct SharedTile {
  STEELKIT_CONST int kLines = Rows;
  STEELKIT_CONST int kDim = Dim;
  STEELKIT_CONST int kWidth = 64; // with kLines, TMA's box
  STEELKIT_CONST int kCount = ceil_div(Dim, kWidth);
  STEELKIT_CONST int kPanelBytes = Rows * 2 * kWidth;
  STEELKIT_CONST int kBytes = ceil_div(PaddedDim, kWidth) * kPanelBytes;

  static_assert(Rows % 16 == 0 && Rows <= 256, "BM and BN must be multiples of 16, up to 256");

  static STEELKIT_FUNC uint address(uint smem, uint row, uint col) {
    const uint panel = smem + col / kWidth * kPanelBytes;
    return Layout::swizzled(panel + Layout::offset(row, col % kWidth));
  }

  // The address field of a wgmma descriptor, in units of 16 bytes. `row` must be a multiple of 8,
  // and `col` of 64.
  static STEELKIT_FUNC uint start(uint smem, int row = 0, int col = 0) {
    return (smem + col / kWidth * kPanelBytes + Layout::offset(row, 0)) / 16 & 0x3FFF;
  }

  // The descriptor of sixteen columns from `col`, in every row.
  static STEELKIT_FUNC ulong k_major(uint start, int col) {
    return Layout::descriptor(start + col / kWidth * kPanelBytes / 16, col % kWidth);
  }

  // The descriptor of sixteen rows from `row`, in every panel.
  static STEELKIT_FUNC ulong mn_major(uint start, int row) {
    return Layout::descriptor(start + Layout::offset(row, 0) / 16 + (kPanelBytes / 16 << 16), 0);
  }

 private:
  using Layout = Slab<64, true>;
};

} // namespace steelkit::hopper
