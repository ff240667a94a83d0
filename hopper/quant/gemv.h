// A quantized weight for the loop in hopper/fragment_loop.h: a lane loads a run of codes, and
// decodes them in registers. Codes pair up in whichever way is cheapest to decode.
#pragma once

#include <steelkit/hopper/fragment_loop.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

template <typename T, typename Format, int Run>
struct QuantizedRuns {
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kRun = Run; // codes
  STEELKIT_CONST int kWords = kRun / 32 * kBits;
  STEELKIT_CONST int kVector = lesser(4, kWords & -kWords); // words in a load
  STEELKIT_CONST int kGroups = ceil_div(kRun, Format::kGroup);
  // Codes 16 bits apart need only a shift to land in the halves of a register.
  STEELKIT_CONST int kApart = 16 % kBits == 0 && (Format::kAffine || kBits == 4) ? 16 / kBits : 1;

  using Scale = typename Format::Scale;
  using Lines = QuantizedView<Format>;

  struct Packed {
    uint words[kWords];
    Scale scales[kGroups];
    Scale biases[kGroups];
  };

  static STEELKIT_FUNC Lines lines_of(Lines b) { return b; }

  static STEELKIT_FUNC bool is_regular(Lines b) {
    return b.words.has_aligned_rows(4 * kVector) && b.scales.col_stride == 1 &&
        b.biases.col_stride == 1;
  }

  static STEELKIT_FUNC void assume_regular(Lines& b) {
    b.words.col_stride = b.scales.col_stride = b.biases.col_stride = 1;
  }

  static STEELKIT_FUNC void pin(Lines& b) {
    asm volatile("" : "+l"(b.words.data), "+l"(b.scales.data), "+l"(b.biases.data));
  }

  static STEELKIT_FUNC void prefetch(Lines run) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(run.words.data));
  }

  // A run, of which `valid` steps exist. The rest are zeros.
  template <bool Whole>
  static STEELKIT_FUNC Packed load(Lines run, int valid) {
    using Vector = metal::conditional_t<
        !Whole || kVector == 1, uint, metal::conditional_t<kVector == 2, uint2, uint4>>;
    Packed packed = {};
    STEELKIT_UNROLL
    for (int word = 0; word < kWords; word += sizeof(Vector) / 4) {
      if (word * 32 / kBits < valid) {
        const Vector loaded = __ldg(reinterpret_cast<const Vector*>(run.words.at(0, word)));
        memcpy(&packed.words[word], &loaded, sizeof(loaded));
      }
    }
    STEELKIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (group * Format::kGroup < valid) {
        packed.scales[group] = __ldg(run.scales.at(0, group));
        packed.biases[group] = Format::kAffine ? __ldg(run.biases.at(0, group)) : Scale(0);
      }
    }
    return packed;
  }

  static STEELKIT_FUNC uint pair(const Packed& packed, int i) {
    const int step = step_of<kApart>(i);
    const int group = step / Format::kGroup;
    const PairDecoder<T, Format> decoder(packed.scales[group], packed.biases[group]);
    const int word = step * kBits / 32;
    const int shift = step * kBits % 32;
    if constexpr (kApart > 1) {
      return decoder.from_halves(packed.words[word] >> shift);
    } else {
      const uint high = shift + 2 * kBits > 32 ? packed.words[word + 1] : 0;
      return decoder(__funnelshift_r(packed.words[word], high, shift) & ((1 << 2 * kBits) - 1));
    }
  }
};

// A longer run takes fewer loads of scales, but more rows of A would not fit in registers beside it.
template <typename T, typename Shape, typename Format, typename Prologue = NoPrologue>
using QuantizedGemvLoop =
    FragmentLoop<T, Shape, QuantizedRuns<T, Format, Shape::BM == 2 ? 64 : 32>, Prologue>;

} // namespace steelkit::hopper
