// A lane's share of a quantized line: a run of codes, and the group that they belong to.
//
// Layout: as in quant/tensor.h.
// Bounds: only the run's own bytes are read, and they must exist.
#pragma once

#include <steelkit/quant/tensor.h>

namespace steelkit {

// `Count` adjacent codes in registers. Eight codes of any width are a whole number of bytes.
template <int Bits, int Count>
struct Codes {
  STEELKIT_CONST int kBytes = Bits * Count / 8;
  static_assert(Count % 8 == 0, "codes are read in eights");

  uint words[ceil_div(kBytes, 4)];

  // Reads just their bytes. `first` is a multiple of Count.
  static STEELKIT_FUNC Codes of(View<uint> stored, int line, uint first) {
    using Piece = metal::conditional_t<
        kBytes % 4 == 0, uint, metal::conditional_t<kBytes % 2 == 0, ushort, uint8_t>>;
    constexpr int kPieces = kBytes / sizeof(Piece);
    constexpr int kPerWord = 4 / sizeof(Piece);
    const uint start = first / Count * kPieces;

    Run<Piece, kPieces> run;
    if (stored.col_stride == 1) {
      const device Piece* pieces = reinterpret_cast<const device Piece*>(stored.at(line, 0));
      run = *reinterpret_cast<const device Run<Piece, kPieces>*>(pieces + start);
    } else {
      STEELKIT_UNROLL
      for (uint i = 0; i < kPieces; ++i) {
        const device uint* word = stored.at(line, (start + i) / kPerWord);
        run.values[i] = reinterpret_cast<const device Piece*>(word)[(start + i) % kPerWord];
      }
    }
    Codes codes = {};
    STEELKIT_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      codes.words[i / kPerWord] |= uint(run.values[i]) << (i % kPerWord * 32 / kPerWord);
    }
    return codes;
  }

  // `i` must be a constant.
  STEELKIT_FUNC uint operator[](int i) const thread {
    const int word = i * Bits / 32;
    const int shift = i * Bits % 32;
    const uint straddling = shift + Bits > 32 ? words[word + 1] << (32 - shift) : 0;
    return (words[word] >> shift | straddling) & ((1u << Bits) - 1);
  }
};

template <typename Format>
struct Group {
  float scale;
  float bias;

  // Each run of `Sharers` lanes wants the same group, so only its first lane reads. Every lane must
  // call this. Without `exists` the group is zeros.
  template <int Sharers>
  static STEELKIT_FUNC Group
  of(const thread QuantizedView<Format>& stored, int line, uint first, bool exists, int lane) {
    Group group = {0, 0};
    if (exists && lane % Sharers == 0) {
      group.scale = Format::scale(*stored.scales.at(line, first / Format::kGroup));
      group.bias = Format::kAffine ? float(*stored.biases.at(line, first / Format::kGroup)) : 0;
    }
    if (Sharers > 1) {
      const ushort reader = ushort(lane & -Sharers);
      group.scale = metal::simd_shuffle(group.scale, reader);
      group.bias = Format::kAffine ? metal::simd_shuffle(group.bias, reader) : 0;
    }
    return group;
  }

  STEELKIT_FUNC float weight(uint code) const thread {
    const float scaled = scale * Format::element(code);
    return Format::kAffine ? scaled + bias : scaled;
  }

  // The weights of `Count` codes from `first` of a line, all in this group. Without `exists` no
  // code is read.
  template <typename T, int Count>
  STEELKIT_FUNC Run<T, Count>
  decode(View<uint> words, int line, uint first, bool exists) const thread {
    Codes<Format::kBits, Count> codes = {};
    if (exists) {
      codes = codes.of(words, line, first);
    }
    Run<T, Count> weights;
    STEELKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      weights.values[i] = T(weight(codes[i]));
    }
    return weights;
  }
};

} // namespace steelkit
