// The formats of quantized weights. Each run of kGroup codes along a stored line shares a scale:
//
//   weight = element(code) * scale(stored scale) + bias
//
// Only affine formats have a bias. nvfp4's global scale is left to the epilogue.
//
// Layout: as in quant/tensor.h.
// Bounds: no memory is touched.
#pragma once

#include <steelkit/core/platform.h>

namespace steelkit {

// A small float's bits, moved to a half's places, are its value times a power of two. That holds
// for its subnormals too.
STEELKIT_FUNC float from_e2m1(uint code) {
  return 16384 * float(as_type<half>(ushort((code << 12 | code << 9) & 0x8E00)));
}

STEELKIT_FUNC float from_e4m3(uint code) {
  const uint magnitude = code & 0x7F;
  const uint bits = magnitude == 0x7F ? 0x7E00 : (code & 0x80) << 8 | magnitude << 7;
  return 256 * float(as_type<half>(ushort(bits)));
}

// 2^(code - 127). The lowest is a subnormal float, and the highest code is NaN.
STEELKIT_FUNC float from_e8m0(uint code) {
  return as_type<float>(code << 23 | uint(code == 0 || code == 255) << 22);
}

template <typename T, int Bits, int GroupSize>
struct Affine {
  using Scale = T;
  STEELKIT_CONST int kBits = Bits;
  STEELKIT_CONST int kGroup = GroupSize;
  STEELKIT_CONST bool kAffine = true;

  static STEELKIT_FUNC float element(uint code) { return float(code); }
  static STEELKIT_FUNC float scale(Scale stored) { return float(stored); }
};

// Small floats: E2M1 in 4 bits or E4M3 in 8. Groups of 32 have E8M0 scales, and of 16 E4M3 ones.
template <int Bits, int GroupSize>
struct Microscaled {
  using Scale = uint8_t;
  STEELKIT_CONST int kBits = Bits;
  STEELKIT_CONST int kGroup = GroupSize;
  STEELKIT_CONST bool kAffine = false;

  static STEELKIT_FUNC float element(uint code) {
    return Bits == 4 ? from_e2m1(code) : from_e4m3(code);
  }

  static STEELKIT_FUNC float scale(Scale stored) {
    return GroupSize == 32 ? from_e8m0(stored) : from_e4m3(stored);
  }
};

using Mxfp4 = Microscaled<4, 32>;
using Mxfp8 = Microscaled<8, 32>;
using Nvfp4 = Microscaled<4, 16>;

} // namespace steelkit
