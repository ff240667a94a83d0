// A lane's share of a quantized line: a run of codes, with the scale and bias of their group.
//
// An Apple GPU shifts, and converts integers, at a quarter of its rate, but reads a half as a float
// for nothing. So codes become halves by masks alone, two in a word. A half's low 11 bits count
// linearly through the subnormals, and an integer code that lies there is worth itself times
// 2^(place - 24). A small float's bits go to a half's places, as in formats.h.
//
// Layout: as in quant/tensor.h.
// Bounds: only the run's own bytes are read, and they must exist.
#pragma once

#include <steelkit/quant/tensor.h>

namespace steelkit {

// `Count` adjacent weights, still packed. Every index into them must be a constant.
template <typename Format, int Count>
struct QuantizedRun {
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kBytes = kBits * Count / 8;
  // The widest load that neither straddles a word nor overruns the codes.
  using Piece = metal::conditional_t<
      kBytes % 4 == 0, uint, metal::conditional_t<kBytes % 2 == 0, ushort, uint8_t>>;
  STEELKIT_CONST int kPieces = kBytes / sizeof(Piece);
  STEELKIT_CONST int kPerWord = 4 / sizeof(Piece);

  static_assert(Count % 8 == 0 && Format::kGroup % Count == 0, "a run is eights of one group");

  uint words[ceil_div(kBytes, 4)];
  float scale;
  float bias;

  static STEELKIT_FUNC QuantizedRun
  of(Run<Piece, kPieces> pieces, typename Format::Scale scale, typename Format::Scale bias) {
    QuantizedRun run = {{}, Format::scale(scale), Format::kAffine ? float(bias) : 0};
    STEELKIT_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      run.words[i / kPerWord] |= uint(pieces.values[i]) << (i % kPerWord * 32 / kPerWord);
    }
    return run;
  }

  // The codes from `first` on move to the front of a run of eight. `first` need not be a constant.
  STEELKIT_FUNC QuantizedRun from(uint first) const thread {
    static_assert(Count == 8, "only eight codes fit in 64 bits");
    constexpr int kLast = ceil_div(kBytes, 4) - 1;
    const ulong bits = (ulong(words[kLast]) << (32 * kLast) | words[0]) >> (first * kBits);
    QuantizedRun run = *this;
    run.words[kLast] = uint(bits >> (32 * kLast));
    run.words[0] = uint(bits);
    return run;
  }

  // Code i's value is reduced(i) * step(i) * kRange.
  STEELKIT_CONST float kRange = Format::kAffine ? 1 << 24 : kBits == 4 ? 1 << 14 : 1 << 8;

  static STEELKIT_FUNC constexpr float step(int i) { return 1.0f / (1 << place(i)); }

  STEELKIT_FUNC float reduced(int i) const thread {
    const int start = i * kBits - place(i);
    const uint pair = Format::kAffine ? integers(i) : kBits == 4 ? e2m1s(i) : e4m3s(i);
    return float(as_type<half2>(pair)[start % 32 / 16]);
  }

  // Weight i, exactly as the format defines it.
  STEELKIT_FUNC float at(int i) const thread {
    const float scaled = scale * (reduced(i) * (step(i) * kRange));
    return Format::kAffine ? scaled + bias : scaled;
  }

  // Weight i over kRange, in one instruction.
  STEELKIT_FUNC float over_range(int i) const thread {
    const float scaled = scale * step(i) * reduced(i);
    return Format::kAffine ? scaled + bias * (1 / kRange) : scaled;
  }

  template <typename T>
  STEELKIT_FUNC Run<T, Count> decoded() const thread {
    Run<T, Count> weights;
    STEELKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      weights.values[i] = T(at(i));
    }
    return weights;
  }

 private:
  // Where code i lies in its half. Codes share a shift by a byte or a nibble where they need one.
  static STEELKIT_FUNC constexpr int place(int i) {
    const int bit = i * kBits % 16;
    const int shifted = bit % 8 + kBits <= 11 ? bit % 8 : bit % 4;
    return !Format::kAffine ? 0 : bit + kBits <= 11 ? bit : shifted;
  }

  // Each of these has code i in one half, and where it can, the code 16 bits away in the other.
  STEELKIT_FUNC uint integers(int i) const thread {
    const int start = i * kBits - place(i);
    const int shift = start % 16;
    const bool straddles = start % 32 + place(i) + kBits > 32;
    const uint window =
        words[start / 32] >> shift | (straddles ? words[start / 32 + 1] << (32 - shift) : 0);
    const uint mask = ((1u << kBits) - 1) << place(i);
    return window & (mask | mask << 16);
  }

  STEELKIT_FUNC uint e2m1s(int i) const thread {
    const uint word = words[i / 8];
    const uint signs = (i % 2 ? word : word << 4) & 0x80808080;
    const uint bytes = signs | ((i % 2 ? word >> 3 : word << 1) & 0x0E0E0E0E);
    return (i % 4 < 2 ? bytes << 8 : bytes) & 0xFF00FF00;
  }

  // The largest magnitude is NaN: one more carries into the half's top exponent bit.
  STEELKIT_FUNC uint e4m3s(int i) const thread {
    const uint word = words[i / 4];
    const uint magnitudes = (i % 2 ? word >> 1 : word << 7) & 0x3F803F80;
    const uint signs = (i % 2 ? word : word << 8) & 0x80008000;
    return signs | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  }
};

// A QuantizedView's lines, as a NearView.
template <typename Format>
struct NearQuantizedView {
  NearView<uint> words;
  NearView<typename Format::Scale> scales;
  const device typename Format::Scale* biases; // laid out as the scales are

  template <bool AllExist>
  STEELKIT_FUNC NearQuantizedView unclamped_if() const thread {
    return {
        words.template unclamped_if<AllExist>(), scales.template unclamped_if<AllExist>(), biases};
  }

  // `first` is a multiple of Count. Lanes that share a group all read it, which costs one access.
  // Fewer than eight codes come at the front of a run of eight.
  template <int Count>
  STEELKIT_FUNC QuantizedRun<Format, greater(8, Count)> run(int line, uint first) const thread {
    if constexpr (Count < 8) {
      return eights<8>(line, first).from(first % 8);
    } else {
      return eights<Count>(line, first);
    }
  }

  // The run of Count codes that holds code `first`.
  template <int Count>
  STEELKIT_FUNC QuantizedRun<Format, Count> eights(int line, uint first) const thread {
    using Result = QuantizedRun<Format, Count>;
    using Piece = typename Result::Piece;
    const uint start =
        uint(words.offset(line)) * Result::kPerWord + first / Count * Result::kPieces;
    const device Piece* pieces = reinterpret_cast<const device Piece*>(words.data) + start;
    const int group = scales.offset(line) + int(first / Format::kGroup);
    return Result::of(
        *reinterpret_cast<const device Run<Piece, Result::kPieces>*>(pieces), scales.data[group],
        Format::kAffine ? biases[group] : typename Format::Scale());
  }
};

// As NearQuantizedView::run, from any strides. A line past the last repeats it.
template <int Count, typename Format>
STEELKIT_FUNC QuantizedRun<Format, greater(8, Count)>
gathered(const thread QuantizedView<Format>& source, int line, uint first) {
  constexpr int kRead = greater(8, Count);
  using Result = QuantizedRun<Format, kRead>;
  using Piece = typename Result::Piece;
  const int row = lesser(line, source.words.rows - 1);
  Run<Piece, Result::kPieces> pieces;
  STEELKIT_UNROLL
  for (uint i = 0; i < Result::kPieces; ++i) {
    const uint piece = first / kRead * Result::kPieces + i;
    const device uint* word = source.words.at(row, piece / Result::kPerWord);
    pieces.values[i] = reinterpret_cast<const device Piece*>(word)[piece % Result::kPerWord];
  }
  const int group = first / Format::kGroup;
  const auto run = Result::of(pieces, *source.scales.at(row, group), *source.biases.at(row, group));
  if constexpr (Count < 8) {
    return run.from(first % 8);
  } else {
    return run;
  }
}

// Decodes Count weights from `first` of a line into threadgroup memory. `top` is near(), if the
// source is; that line and up to 255 after it can be read. A line past the last repeats it.
template <int Count, typename T, typename Format>
STEELKIT_FUNC void decode_run(
    const thread QuantizedView<Format>& source, int top, int line, uint first,
    threadgroup T* target) {
  if (source.is_near()) {
    const auto run = source.near(top).template run<Count>(line, first);
    *reinterpret_cast<threadgroup Run<T, Count>*>(target) = run.template decoded<T>();
    return;
  }
  STEELKIT_ROLLED
  for (int i = 0; i < Count; ++i) {
    target[i] = T(source.element(top + line, first + i));
  }
}

} // namespace steelkit
