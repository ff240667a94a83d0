// How 16-bit operands lie in shared memory, as TMA writes them and wgmma reads them.
#pragma once

#include <steelkit/hopper/msl.h>
#include <steelkit/core/platform.h>

namespace steelkit::hopper {

// A threadgroup has a multiprocessor's 227 KB to itself, and keeps 1 KB for barriers and the like.
STEELKIT_CONST int kTileBytes = 226 * 1024;

STEELKIT_CONST int kSlabDepth = 64;

STEELKIT_FUNC constexpr bool is_power_of_two(int n) {
  return (n & (n - 1)) == 0;
}

// A condition that a generic lambda gets as a constant.
template <bool Value>
struct BoolConstant {
  STEELKIT_CONST bool value = Value;
  constexpr operator bool() const { return Value; }
};

// `Extent` rows of A or columns of B, by 64 steps of K, in the orientation of the source.
//   K-major:   one panel of Extent lines, each 64 steps of K.
//   MN-major:  panels of 64 lines, one for each step of K, each line up to 64 of the Extent.
// A slab starts on a multiple of 1024 bytes.
template <int Extent, bool KMajor>
struct Slab {
  STEELKIT_CONST bool kKMajor = KMajor;
  STEELKIT_CONST int kWidth = KMajor ? kSlabDepth : lesser(Extent, 64);
  STEELKIT_CONST int kLines = KMajor ? Extent : kSlabDepth;
  STEELKIT_CONST int kPanels = KMajor ? 1 : Extent / kWidth;
  STEELKIT_CONST int kLineBytes = 2 * kWidth;
  STEELKIT_CONST int kPanelBytes = kLines * kLineBytes;
  STEELKIT_CONST int kBytes = kPanels * kPanelBytes;

  static_assert(Extent >= 16 && Extent <= 256 && Extent % (Extent > 128 ? 32 : 16) == 0,
                "BM and BN must be multiples of 16 up to 128, or of 32 up to 256");

  // Of step `k` of row or column `i`, before the swizzle.
  static STEELKIT_FUNC uint offset(uint i, uint k) {
    return KMajor ? i * kLineBytes + 2 * k
                  : i / kWidth * kPanelBytes + k * kLineBytes + 2 * (i % kWidth);
  }

  // The swizzle spans a line: address bits 7 and up flip the 16-byte chunk within it.
  static STEELKIT_FUNC uint swizzled(uint offset) {
    return offset ^ (offset >> 3 & (kLineBytes - 16));
  }

  // wgmma's view of 16 steps of K from step `k`, in slabs that follow each other along K. `start`
  // is a slab's address over 16, plus 512 for every 64 rows or columns to skip. Under 64 rows of A
  // the view repeats or overruns the slab, into results that are never stored.
  static STEELKIT_FUNC ulong descriptor(uint start, int k) {
    constexpr uint kSwizzle = kLineBytes == 128 ? 1 : kLineBytes == 64 ? 2 : 3;
    constexpr uint kPanelStep = kPanels > 1 ? kPanelBytes : 0;
    constexpr uint kEightLines = 8 * kLineBytes;
    const uint offset = k / kSlabDepth * kBytes + k % kSlabDepth * (KMajor ? 2 : kLineBytes);
    const uint low = start + (offset / 16 + (kPanelStep / 16 << 16));
    return low | ulong(kEightLines / 16 | kSwizzle << 30) << 32;
  }
};

// BK steps of K, as slabs that start `Pitch` bytes apart. Rows and columns are the source's.
template <int Extent, int BK, bool KMajor, int Pitch>
struct Block {
  using Slab = hopper::Slab<Extent, KMajor>;
  STEELKIT_CONST int kPanels = BK / kSlabDepth * Slab::kPanels;
  STEELKIT_CONST int kRows = KMajor ? Extent : BK;
  STEELKIT_CONST int kCols = KMajor ? BK : Extent;

  static_assert(BK >= kSlabDepth && is_power_of_two(BK), "BK must be a power of two from 64");

  // Where panel i starts, in the source and in shared memory.
  static STEELKIT_FUNC int row(int i) { return KMajor ? 0 : i / Slab::kPanels * kSlabDepth; }
  static STEELKIT_FUNC int col(int i) { return (KMajor ? i : i % Slab::kPanels) * Slab::kWidth; }
  static STEELKIT_FUNC int offset(int i) {
    return i / Slab::kPanels * Pitch + i % Slab::kPanels * Slab::kPanelBytes;
  }
};

} // namespace steelkit::hopper
