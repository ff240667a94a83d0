// Decodes two adjacent codes into the pair of 16-bit weights that an MMA takes from a register.
//
// Conversions from integers are slow here. So the codes' bits are placed in the pair's two floats,
// exact arithmetic makes them the elements, and one fma scales and rounds them.
#pragma once

#include <steelkit/hopper/wgmma.h>
#include <steelkit/quant/formats.h>

namespace steelkit::hopper {

template <typename T>
STEELKIT_FUNC uint pair_fma(uint a, uint b, uint c) {
  if constexpr (kIsBfloat<T>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

STEELKIT_FUNC constexpr uint both(uint bits) {
  return bits * 0x10001;
}

// (bits & Mask) | Rest in one instruction. The compiler makes two of it, as both are constants.
template <uint Mask, uint Rest>
STEELKIT_FUNC uint masked_onto(uint bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "n"(Mask), "n"(Rest));
  return bits;
}

// For one group.
template <typename T, typename Format>
struct PairDecoder {
  using Scale = typename Format::Scale;

  STEELKIT_FUNC PairDecoder(Scale stored_scale, Scale stored_bias) {
    if constexpr (Format::kAffine) {
      scale = both(as_type<ushort>(stored_scale));
      bias = both(as_type<ushort>(stored_bias));
    } else if constexpr (kInFloat) {
      scale = as_type<uint>(Format::scale(stored_scale));
    } else {
      scale = pack<T>(Format::scale(stored_scale), Format::scale(stored_scale));
    }
  }

  // `codes` holds the two, and zeros above them.
  STEELKIT_FUNC uint operator()(uint codes) const {
    return from_halves(kBits == 8 && !Format::kAffine ? codes : spread(codes));
  }

  // From a code at the bottom of each half, under any other bits. E4M3 codes stay adjacent.
  STEELKIT_FUNC uint from_halves(uint codes) const {
    if constexpr (Format::kAffine) {
      return pair_fma<T>(integers(codes), scale, bias);
    } else if constexpr (kInFloat) {
      const float2 elements = __half22float2(as_type<__half2>(small_floats<half>(codes)));
      return pack<T>(elements.x * as_type<float>(scale), elements.y * as_type<float>(scale));
    } else {
      return pair_fma<T>(small_floats<T>(codes), scale, kNothing);
    }
  }

  // In 128 as a bfloat16, and 1024 as a half, the last bit is worth 1.
  static STEELKIT_FUNC uint integers(uint codes) {
    constexpr uint kBase = both(kIsBfloat<T> ? 0x4300 : 0x6400);
    constexpr uint kMinusOne = both(kIsBfloat<T> ? 0xBF80 : 0xBC00);
    if constexpr (kBits == 8 && kIsBfloat<T>) {
      // Seven bits fit. The base stands in for the eighth, and is taken off where that is clear.
      const uint unwanted = (~codes & both(0x80)) * (0x4300 / 0x80);
      return pair_fma<T>(unwanted, kMinusOne, masked_onto<both(0x7F), kBase>(codes));
    } else {
      return pair_fma<T>(kBase, kMinusOne, masked_onto<kMask, kBase>(codes));
    }
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST uint kMask = both((1 << kBits) - 1);
  STEELKIT_CONST uint kNothing = both(0x8000); // adding -0 changes no value
  // E4M3 converts only to half, and a half cannot hold an E8M0 scale.
  STEELKIT_CONST bool kInFloat = kBits == 8 || (!kIsBfloat<T> && Format::kGroup == 32);

  uint scale;
  uint bias;

  static STEELKIT_FUNC uint spread(uint codes) {
    return 3 * kBits <= 16 ? codes * (1 + (1 << (16 - kBits)))
                           : __byte_perm(codes, codes << (16 - kBits), 0x7610);
  }

  template <typename U>
  static STEELKIT_FUNC uint small_floats(uint codes) {
    if constexpr (kBits == 8) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(ushort(codes)));
      return codes;
    } else {
      // As in from_e2m1: the bits in their places are 2^-126 or 2^-14 times the element.
      constexpr int kPlace = kIsBfloat<U> ? 6 : 9;
      const uint nibbles = codes & kMask;
      const uint placed = (nibbles << 12 | nibbles << kPlace) & both(0x8000 | 7 << kPlace);
      return pair_fma<U>(placed, both(kIsBfloat<U> ? 0x7E80 : 0x7400), kNothing);
    }
  }
};

} // namespace steelkit::hopper
