// Quantized matrices in device memory, as mx.quantize lays them out, with any strides.
//
// Layout: a matrix is lines of codes. Each line is one little-endian stream of bits in 32-bit
// words, and has a scale, and perhaps a bias, for each group. A line's length is a whole number of
// groups. A weight's lines run along K, one for each column of the result; otherwise along N.
// Bounds: none are checked. A view can be cut only between groups.
#pragma once

#include <steelkit/core/tensor.h>
#include <steelkit/quant/formats.h>

namespace steelkit {

template <typename Format>
struct NearQuantizedView;

template <typename Format>
struct QuantizedView {
  using Scale = typename Format::Scale;

  View<uint> words;
  View<Scale> scales;
  View<Scale> biases; // a format without them repeats the scales here

  // What lies from code `first`, a multiple of 32, of `line` on.
  STEELKIT_FUNC QuantizedView from(int line, int first) const thread {
    const int group = uint(first) / Format::kGroup;
    const int word = uint(first) / 32 * Format::kBits;
    return {words.from(line, word), scales.from(line, group), biases.from(line, group)};
  }

  STEELKIT_FUNC bool is_near() const thread {
    const bool alike = scales.row_stride == biases.row_stride;
    return words.is_near() && scales.is_near() && biases.is_near() && alike;
  }

  // As View::near. It needs quant/codes.h.
  STEELKIT_FUNC NearQuantizedView<Format> near(int line) const thread {
    return {words.near(line), scales.near(line), biases.near(line).data};
  }

  // One weight, from any strides. A line past the last repeats it.
  STEELKIT_FUNC float element(int line, uint index) const thread {
    constexpr uint kBits = Format::kBits;
    const int row = lesser(line, words.rows - 1);
    const int word = index / 32 * kBits + index % 32 * kBits / 32;
    const uint shift = index * kBits % 32;
    uint code = *words.at(row, word) >> shift;
    if (32 % kBits != 0 && shift + kBits > 32) {
      code |= *words.at(row, word + 1) << (32 - shift);
    }
    const int group = index / Format::kGroup;
    const float scale = Format::scale(*scales.at(row, group));
    const float scaled = scale * Format::element(code & ((1u << kBits) - 1));
    return Format::kAffine ? scaled + float(*biases.at(row, group)) : scaled;
  }
};

// B from (k, col) on, in the orientation that it is stored in.
template <bool IsWeight, typename Format>
STEELKIT_FUNC QuantizedView<Format> stored_from(QuantizedView<Format> b, int k, int col) {
  return IsWeight ? b.from(col, k) : b.from(k, col);
}

// Stands in for a Tensor as the B of a Product.
template <typename Format, int Axes, bool IsWeight>
struct QuantizedTensor {
  using Matrix = QuantizedView<Format>;
  STEELKIT_CONST int kUnit = IsWeight ? Format::kGroup : 1;

  Tensor<uint, Axes> words;
  Tensor<typename Format::Scale, Axes> scales;
  Tensor<typename Format::Scale, Axes> biases;

  // From the three arrays as MLX describes them. `shape` is the first one's.
  static STEELKIT_FUNC QuantizedTensor of(
      const device uint* codes, Extents shape, Strides strides,
      const device typename Format::Scale* scales, Strides scale_strides,
      const device typename Format::Scale* biases, Strides bias_strides) {
    using Groups = Tensor<typename Format::Scale, Axes>;
    const Batch<Axes> batch = Batch<Axes>::of(shape);
    const int lines = shape.from_last(1, 1);
    const int groups = int(ulong(shape.from_last(0, 1)) * 32 / (Format::kBits * Format::kGroup));
    return {
        Tensor<uint, Axes>::of(codes, shape, strides),
        Groups::of(scales, scale_strides, batch, lines, groups),
        Groups::of(biases, bias_strides, batch, lines, groups)};
  }

  STEELKIT_FUNC int cols() const thread {
    return IsWeight ? scales.first.rows : scales.first.cols * Format::kGroup;
  }

  STEELKIT_FUNC Matrix matrix(BatchIndex<Axes> index) const thread {
    return {words.matrix(index), scales.matrix(index), biases.matrix(index)};
  }

  STEELKIT_FUNC bool is_shared(Batch<Axes> batch) const thread {
    return words.is_shared(batch) && scales.is_shared(batch) && biases.is_shared(batch);
  }
};

} // namespace steelkit
