// Products of 4-bit affine codes in shared memory, which are never decoded. A code c goes into
// mma.sync as the float 16 + c, and a group's scale s and bias b are applied to its sums:
//
//   sum (s c + b) x = s sum (16 + c) x + (b - 16 s) sum x
//
// Layout: a chunk is 32 codes of a line. Lane (r, q) of 8 x 4 has word q of a chunk, in lines r and
// r + 8, and the same eight steps of row r. Its sums[2 h + i] is for line r + 8 h and row 2 q + i.
#pragma once

#include <steelkit/hopper/quant/block.h>
#include <steelkit/hopper/runs.h>

namespace steelkit::hopper {

// words[2 c + h] is of chunk `chunk + c`, in line `line + 8 h + r`. `Transposed` gives the lane
// 16-bit piece r of that chunk, in lines `line + 8 h + 2 q` and the next.
template <bool Transposed = false, typename Words>
STEELKIT_FUNC void load_chunks(uint (&words)[4], const Words& from, int line, int chunk, int lane) {
  const uint at = shared_address(&from.values[line + lane % 16][4 * (chunk + lane / 16)]);
#define STEELKIT_LOAD(how)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
               : "r"(at) : "memory")
  if constexpr (Transposed) {
    STEELKIT_LOAD(".trans");
  } else {
    STEELKIT_LOAD("");
  }
#undef STEELKIT_LOAD
}

// One shift readies a word's codes i and i + 4, so eight steps of a row must pair up likewise.
STEELKIT_FUNC void pair_as_codes(uint (&x)[4]) {
  const uint was[4] = {x[0], x[1], x[2], x[3]};
  STEELKIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    x[i] = __byte_perm(was[i / 2], was[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
  }
}

// A warp's part of `Eights` times eight rows, over `Depth` steps.
template <typename T, typename Format, int Eights, int Depth>
struct NibbleRows {
  STEELKIT_CONST int kChunks = Depth / 32;
  STEELKIT_CONST int kGroupChunks = lesser(Depth, Format::kGroup) / 32;
  STEELKIT_CONST int kGroups = kChunks / kGroupChunks;

  static_assert(Format::kAffine && Format::kBits == 4, "this loop takes 4-bit affine codes");
  static_assert(Depth % 64 == 0, "a warp must have a multiple of 64 steps");

  uint x[Eights][kChunks][4];
  float totals[Eights][kGroups][4]; // sum x

  // Once, after `x` has been loaded in the order of its steps.
  STEELKIT_FUNC void prepare() {
    constexpr uint kOnes = both(kIsBfloat<T> ? 0x3F80 : 0x3C00);
    memset(totals, 0, sizeof(totals));
    STEELKIT_UNROLL
    for (int i = 0; i < Eights * kChunks; ++i) {
      uint(&own)[4] = x[i / kChunks][i % kChunks];
      pair_as_codes(own);
      float(&total)[4] = totals[i / kChunks][i % kChunks / kGroupChunks];
      mma_sync<T>(total, {kOnes, kOnes, kOnes, kOnes}, own[0], own[1]);
      mma_sync<T>(total, {kOnes, kOnes, kOnes, kOnes}, own[2], own[3]);
    }
  }

  // Adds the products with 16 of a PackedBlock's lines to sums(eight). `k` is a multiple of Depth.
  template <typename Block, typename Sums>
  STEELKIT_FUNC void multiply_add(Sums sums, const Block& block, int line, uint k, int lane) const {
    Run<T, kGroups> groups[2][2]; // scales and biases, of each line
    STEELKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const T* first = &block.scales[i / 2].values[line + i % 2 * 8 + lane / 4][k / Format::kGroup];
      groups[i / 2][i % 2] = *reinterpret_cast<const Run<T, kGroups>*>(first);
    }
    uint words[kChunks / 2][4];
    STEELKIT_UNROLL
    for (int i = 0; i < kChunks / 2; ++i) {
      load_chunks(words[i], block.words, line, k / 32 + 2 * i, lane);
    }
    STEELKIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      float raw[Eights][4] = {};
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * kGroupChunks; ++i) {
        const int chunk = group * kGroupChunks + i / 2, pair = i % 2 * 2;
        const uint top = words[chunk / 2][chunk % 2 * 2], low = words[chunk / 2][chunk % 2 * 2 + 1];
        const uint codes[4] = {
            lifted(top, pair), lifted(low, pair), lifted(top, pair + 1), lifted(low, pair + 1)};
        STEELKIT_UNROLL
        for (int m = 0; m < Eights; ++m) {
          mma_sync<T>(raw[m], codes, x[m][chunk][pair], x[m][chunk][pair + 1]);
        }
      }
      STEELKIT_UNROLL
      for (int i = 0; i < 4 * Eights; ++i) {
        const float scale = groups[0][i / 2 % 2].at(group);
        const float offset = fmaf(scale, -16, groups[1][i / 2 % 2].at(group));
        float& sum = sums(i / 4)[i % 4];
        sum = fmaf(scale, raw[i / 4][i % 4], fmaf(offset, totals[i / 4][group][i % 2], sum));
      }
    }
  }

 private:
  // Codes i and i + 4, plus 16. At the top of the mantissa, they lose least to the cancellation.
  static STEELKIT_FUNC uint lifted(uint word, int i) {
    constexpr int kPlace = kIsBfloat<T> ? 3 : 6;
    const uint placed = 4 * i < kPlace ? word << (kPlace - 4 * i) : word >> (4 * i - kPlace);
    return masked_onto<both(15 << kPlace), both(kIsBfloat<T> ? 0x4180 : 0x4C00)>(placed);
  }
};

} // namespace steelkit::hopper
