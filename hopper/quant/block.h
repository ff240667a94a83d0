// A block of quantized weights in shared memory, still packed: BN columns by BK steps of K.
//
// The producer warpgroup copies it there, and consumers decode it into wgmma's register operand.
// Which column a fragment's row stands for is free, so a lane takes two adjacent ones.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

// `Lines` lines of `Length` elements, `Pad` bytes apart.
template <typename Element, int Lines, int Length, int Pad = 0>
struct alignas(16) PackedLines {
  Element values[Lines][Length + Pad / sizeof(Element)];

  // What `source` lacks becomes zero. Every producer thread calls it, and may leave copies in flight.
  STEELKIT_FUNC void copy(View<Element> source, uint index) {
    if (kPiece >= 4 && source.has_aligned_rows(kPiece)) {
      source.col_stride = 1; // now a constant
      copy_async<greater(kPiece, 4)>(source, index);
    } else if (kPiece >= 4 && (sizeof(Element) == 4 || source.has_aligned_rows(4))) {
      copy_async<4>(source, index);
    } else {
      constexpr int kBurst = lesser(4, ceil_div(Lines * Length, kProducerThreads));
#pragma unroll kBurst
      for (uint i = index; i < Lines * Length; i += kProducerThreads) {
        const int line = i / Length;
        const int col = i % Length;
        const bool exists = line < source.rows && col < source.cols;
        values[line][col] = exists ? __ldg(source.at(line, col)) : Element(0);
      }
    }
  }

 private:
  STEELKIT_CONST int kBytes = Length * sizeof(Element);
  STEELKIT_CONST int kPiece = lesser(16, kBytes & -kBytes);

  template <int Piece>
  STEELKIT_FUNC void copy_async(View<Element> source, uint index) {
    // A power of two of threads spans a line, so that a thread keeps to its columns.
    constexpr int kPieces = greater(1, kBytes / Piece);
    constexpr int kAcross = power_of_two_from(kPieces);
    constexpr int kDown = kProducerThreads / kAcross;
    constexpr int kUnroll = Piece == kPiece ? 8 : 1;
    asm volatile("" : "+r"(index)); // as in Pieces: hoisting every path's addresses would spill
    const int col = index % kAcross * (Piece / sizeof(Element));
    const int top = index / kAcross;
    if (col >= Length || top >= Lines) {
      return;
    }
    const int bytes = greater(0, lesser(Piece / sizeof(Element), source.cols - col)) * sizeof(Element);
    const Element* from = source.at(top, col);
    const uint to = shared_address(&values[top][col]);
#pragma unroll kUnroll
    for (int down = 0; down < Lines; down += kDown, from += kDown * source.row_stride) {
      const uint at = to + down * sizeof(values[0]);
      const int valid = down < source.rows - top ? bytes : 0;
      if constexpr (Piece == 16) {
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(at), "l"(from),
                     "r"(valid)
                     : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(at), "l"(from),
                     "n"(Piece), "r"(valid)
                     : "memory");
      }
    }
  }

  static constexpr int power_of_two_from(int n) {
    return n <= 1 ? 1 : 2 * power_of_two_from((n + 1) / 2);
  }
};

template <typename T, typename Format, int BN, int BK, bool IsWeight>
struct PackedBlock {
  // `source` starts at the block's corner.
  STEELKIT_FUNC void copy(QuantizedView<Format> source, uint index) {
    words.copy(source.words, index);
    scales[0].copy(source.scales, index);
    if constexpr (Format::kAffine) {
      scales[1].copy(source.biases, index);
    }
  }

  // The operands of four wgmmas: 64 steps from `k`, of columns `col` and `col + 1`.
  STEELKIT_FUNC void decode(uint (&a)[4][4], int k, int col, int lane) const {
    if constexpr (IsWeight) {
      decode_along_k(a, k, col, lane % 4);
    } else {
      decode_along_n(a, k + lane % 4 * 2, col);
    }
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kLines = IsWeight ? BN : BK;
  STEELKIT_CONST int kLength = IsWeight ? BK : BN;
  STEELKIT_CONST uint kPairMask = (1 << 2 * kBits) - 1;

  // The padding puts a warp's lines in different banks.
  PackedLines<uint, kLines, kLength / 32 * kBits, 16> words;
  PackedLines<typename Format::Scale, kLines, ceil_div(kLength, Format::kGroup)>
      scales[1 + Format::kAffine]; // then the biases

  STEELKIT_FUNC PairDecoder<T, Format> decoder(int line, uint first) const {
    const int group = first / Format::kGroup;
    return {scales[0].values[line][group], scales[Format::kAffine].values[line][group]};
  }

  // Four lanes read the same words, and each takes its own pair from every eight codes.
  STEELKIT_FUNC void decode_along_k(uint (&a)[4][4], int k, int col, int pair) const {
    STEELKIT_UNROLL
    for (int h = 0; h < 2; ++h) {
      struct alignas(kBits % 2 ? 8 : 16) Slab {
        uint words[2 * kBits];
      };
      const Slab slab = reinterpret_cast<const Slab*>(words.values[col + h])[k / kSlabDepth];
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
        a[eight / 2][eight % 2 * 2 + h] = decoder(col + h, k + 8 * eight)(codes);
      }
    }
  }

  // A decoded pair is two columns of one step, so those of two steps trade halves.
  STEELKIT_FUNC void decode_along_n(uint (&a)[4][4], int k, uint col) const {
    STEELKIT_UNROLL
    for (int eight = 0; eight < 8; ++eight) {
      uint pairs[2];
      STEELKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int line = k + 8 * eight + i;
        const uint* word = &words.values[line][col * kBits / 32];
        const uint high = 16 % kBits ? word[1] : 0; // at worst, padding
        pairs[i] = decoder(line, col)(__funnelshift_r(word[0], high, col * kBits) & kPairMask);
      }
      a[eight / 2][eight % 2 * 2] = __byte_perm(pairs[0], pairs[1], 0x5410);
      a[eight / 2][eight % 2 * 2 + 1] = __byte_perm(pairs[0], pairs[1], 0x7632);
    }
  }
};

} // namespace steelkit::hopper
