// A block of quantized weights in shared memory, still packed: BN columns by BK steps of K.
//
// The producer warpgroup copies it there, and consumers decode it into wgmma's register operand.
// Which column a fragment's row stands for is free, so a lane takes two adjacent ones.
#pragma once

#include <steelkit/hopper/quant/lines.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

template <typename T, typename Format, int BN, int BK, bool IsWeight>
struct PackedBlock {
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kLines = IsWeight ? BN : BK;
  STEELKIT_CONST int kLength = IsWeight ? BK : BN;

  // The padding puts a warp's lines in different banks.
  using Words = PackedLines<uint, kLines, kLength / 32 * kBits, 16>;
  using Scales = PackedLines<typename Format::Scale, kLines, ceil_div(kLength, Format::kGroup)>;

  Words words;
  Scales scales[1 + Format::kAffine]; // then the biases

  // One thread's way from block to block. `source` starts at the first block's corner.
  template <int Threads, int Prefetch = 256>
  struct Copier {
    LineCopier<Words, Threads, Prefetch> words;
    LineCopier<Scales, Threads, Prefetch> scales;
    LineCopier<Scales, Threads, Prefetch> biases;

    STEELKIT_FUNC Copier(QuantizedView<Format> source, uint index)
        : words(source.words, index), scales(source.scales, index), biases(source.biases, index) {}

    STEELKIT_FUNC bool is_regular() const {
      return words.is_regular() && scales.is_regular() && biases.is_regular();
    }

    template <bool AlongLines = IsWeight, bool Regular = false>
    STEELKIT_FUNC void copy_next(PackedBlock& block) {
      words.template copy<Regular>(block.words);
      scales.template copy<Regular>(block.scales[0]);
      if constexpr (Format::kAffine) {
        biases.template copy<Regular>(block.scales[1]);
      }
      words.template next<AlongLines, Regular>();
      scales.template next<AlongLines, Regular>();
      biases.template next<AlongLines, Regular>();
    }
  };

  // The operands of four wgmmas: 64 steps from `k`, of columns `col` and `col + 1`.
  STEELKIT_FUNC void decode(uint (&a)[4][4], int k, int col, int lane) const {
    if constexpr (IsWeight) {
      decode_along_k(a, 0, k, col, lane % 4);
      decode_along_k(a, 1, k, col + 1, lane % 4);
    } else {
      decode_along_n(a, k, col, lane % 4);
    }
  }

  // Half `h` of those operands, from a weight's column. Four lanes read the same words, and each
  // takes its own pair from every eight codes.
  STEELKIT_FUNC void decode_along_k(uint (&a)[4][4], int h, int k, int col, int pair) const {
    struct alignas(kBits % 2 ? 8 : 16) Slab {
      uint words[2 * kBits];
    };
    const Slab slab = reinterpret_cast<const Slab*>(words.values[col])[k / kSlabDepth];
    STEELKIT_UNROLL
    for (int eight = 0; eight < 8; ++eight) {
      const int word = eight * kBits / 4;
      const int skip = eight * kBits % 4 * 8; // bits of that word before these eight codes
      const uint low = slab.words[word];
      const uint high = slab.words[lesser(word + 1, 2 * kBits - 1)];
      uint codes;
      if constexpr (kBits == 4) {
        codes = __byte_perm(low, 0, 0x4440 + pair);
      } else {
        codes = uint((ulong(high) << 32 | low) >> (skip + 2 * kBits * pair)) & kPairMask;
      }
      const int group = (k + 8 * eight) / Format::kGroup;
      const PairDecoder<T, Format> decode(
          scales[0].values[col][group], scales[Format::kAffine].values[col][group]);
      a[eight / 2][eight % 2 * 2 + h] = decode(codes);
    }
  }

 private:
  STEELKIT_CONST uint kPairMask = (1 << 2 * kBits) - 1;

  // A decoded pair is two columns of one step, so those of two steps trade halves.
  STEELKIT_FUNC void decode_along_n(uint (&a)[4][4], int k, uint col, uint pair) const {
    // As pointers, so that each load's place is a constant from one of them.
    const uint* first = &words.values[2 * pair][col * kBits / 32];
    const auto* scale = &scales[0].values[2 * pair][col / Format::kGroup];
    const auto* bias = &scales[Format::kAffine].values[2 * pair][col / Format::kGroup];
    STEELKIT_UNROLL
    for (int eight = 0; eight < 8; ++eight) {
      uint pairs[2];
      STEELKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int line = k + 8 * eight + i;
        const uint* word = first + line * (sizeof(words.values[0]) / 4);
        const PairDecoder<T, Format> decode(
            scale[line * Scales::kLength], bias[line * Scales::kLength]);
        const uint high = 16 % kBits ? word[1] : 0; // at worst, padding
        pairs[i] = decode(__funnelshift_r(word[0], high, col * kBits) & kPairMask);
      }
      a[eight / 2][eight % 2 * 2] = __byte_perm(pairs[0], pairs[1], 0x5410);
      a[eight / 2][eight % 2 * 2 + 1] = __byte_perm(pairs[0], pairs[1], 0x7632);
    }
  }
};

} // namespace steelkit::hopper
