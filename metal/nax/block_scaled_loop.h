// The nax layer's "block_scaled" loop, for macOS 27: matmul2d takes an mxfp4 or mxfp8 weight as it
// is stored, with its scales as a second plane. It is the whole-tile loop with other tensors for B.
// A tile whose arrays miss Metal's rules is decoded instead.
//
// Layout: B is (N, K), since a scaled right operand must be transposed.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/nax/decoding_loop.h>
#include <steelkit/nax/tile_loop.h>

namespace steelkit {
namespace nax {

template <typename T, typename Format, typename Whole>
struct BlockScaledTensors {
  using Matrix = QuantizedView<Format>;

  static_assert(metal::is_same_v<T, half>, "only half multiplies fp4 and fp8");
  static_assert(!Format::kAffine && Format::kGroup == 32, "a scale plane is ue8m0, 32 x 1");
  static_assert(Whole::K, "K must be a multiple of BK");

  // Whether tensors can describe the lines from `col` on. Their stride is K, so it is small
  // enough wherever A is a tensor.
  template <Layout L>
  static STEELKIT_FUNC bool takes(Matrix b, int col) {
    static_assert(L == Layout::ColumnMajor, "B's groups must run along K");
    const Matrix lines = b.from(col, 0);
    // A plane has no strides of its own, so neither array may have gaps between its lines.
    const bool packed = is_packed(lines.words) && is_packed(lines.scales);
    // Apple states this rule for the codes, and leaves it open for the scales.
    const bool plane_aligned = reinterpret_cast<ulong>(lines.scales.data) % kAlignment == 0;
    return packed && plane_aligned && lines.words.has_aligned_rows(kAlignment);
  }

  // The tensor spans whole lines, since only a slice may start between multiples of 128 bytes.
  template <Layout, size_t Depth, size_t Cols>
  static STEELKIT_FUNC auto block(Matrix b, int k, int col, int, int cols) {
    using Sizes = metal::dextents<int, 2>;
    using Lines = metal::tensor<device Code, Sizes, metal::tensor_inline, Plane>;
    const Matrix lines = b.from(col, 0);
    Plane plane((typename Plane::data_handle_type)lines.scales.data);
    Lines whole(
        (typename Lines::data_handle_type)lines.words.data,
        Sizes(length(b), cols),
        metal::array<int, 2>{1, length(b)},
        plane);
    return whole.template slice<Depth, Cols>(k, 0);
  }

 private:
  using Code = metal::conditional_t<
      Format::kBits == 4, metal::metal_fp4_e2m1_format, metal::metal_fp8_e4m3_format>;
  using Plane = metal::tensor_blockwise<
      metal::tensor_plane_scales, device metal::metal_fp8_ue8m0_format, 32, 1>;

  STEELKIT_CONST int kAlignment = 128;

  static STEELKIT_FUNC int length(Matrix b) { return b.scales.cols * Format::kGroup; }

  template <typename U>
  static STEELKIT_FUNC bool is_packed(View<U> lines) {
    return lines.col_stride == 1 && lines.row_stride == lines.cols;
  }
};

template <typename T, typename Shape, typename Expected, typename Whole, typename Format>
using BlockScaledLoop = TileLoop<
    T, Shape, Expected, Whole, BlockScaledTensors<T, Format, Whole>,
    DecodingLoop<T, Shape, Expected, Whole, Format>>;

} // namespace nax
} // namespace steelkit
