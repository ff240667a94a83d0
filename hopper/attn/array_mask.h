// A lane's part of one block of an array mask, which the forward loop loads while Q K^T runs.
// Read score by score through the wiring, a mask would cost more than the softmax does.
//
// Layout: as the scores' accumulator, in pairs of adjacent keys. The array has any strides.
// Bounds: a key past the last gets an arbitrary value. Its block is not full, so sees() masks it.
#pragma once

#include <steelkit/hopper/wgmma.h>
#include <steelkit/kernels/attention.h>

namespace steelkit::hopper {

template <typename T, int BN>
struct MaskPairs {
  STEELKIT_CONST int kBits = 8 * sizeof(T);

  uint pairs[BN / 4];

  // `top` and `bottom` are the lane's two rows, and `first` is the block's first key.
  STEELKIT_FUNC void
  load(const attn::Heads<T>& array, attn::Indices top, attn::Indices bottom, int first, int lane) {
    const View<T> mask = attn::head_of(array, top.batch, top.head);
    const T* rows[2] = {mask.at(top.query, 0), mask.at(bottom.query, 0)};
    const int left = first + col_of(0, lane);
    if (mask.has_aligned_rows(2 * sizeof(T)) && mask.cols % 2 == 0) {
      STEELKIT_UNROLL
      for (int i = 0; i < BN / 2; i += 2) {
        const int col = col_of(i, 0);
        pairs[i / 2] = col < mask.cols - left ? bits<2>(rows[half_of(i)] + left + col) : 0;
      }
    } else if (mask.col_stride == 1) {
      gather([&](int i) {
        const int col = col_of(i, 0);
        return col < mask.cols - left ? bits<1>(rows[half_of(i)] + left + col) : 0;
      });
    } else {
      gather([&](int i) {
        const int key = lesser(first + col_of(i, lane), mask.cols - 1);
        return bits<1>(rows[half_of(i)] + key * mask.col_stride);
      });
    }
  }

  // The value for the lane's ith score.
  STEELKIT_FUNC auto at(int i) const {
    const int shift = i % 2 * kBits;
    if constexpr (sizeof(T) == 1) {
      return bool(pairs[i / 2] & (0xFF << shift));
    } else {
      return float(as_type<T>(ushort(pairs[i / 2] >> shift)));
    }
  }

 private:
  template <typename Element>
  STEELKIT_FUNC void gather(Element element) {
    STEELKIT_UNROLL
    for (int i = 0; i < BN / 2; i += 2) {
      pairs[i / 2] = element(i) | element(i + 1) << kBits;
    }
  }

  // `Count` adjacent elements, in one load.
  template <int Count>
  static STEELKIT_FUNC uint bits(const T* from) {
    if constexpr (Count * kBits == 32) {
      return __ldg(reinterpret_cast<const uint*>(from));
    } else if constexpr (Count * kBits == 16) {
      return __ldg(reinterpret_cast<const ushort*>(from));
    } else {
      return __ldg(reinterpret_cast<const unsigned char*>(from));
    }
  }
};

// The wiring's score() and sees(), for the lane's ith score of a block. This one loads nothing.
template <typename Wiring>
struct DirectScoring {
  using Row = typename Wiring::Row;

  const Wiring& wiring;

  STEELKIT_FUNC void load(Row, Row, int, int) {}
  STEELKIT_FUNC float score(float qk, Row row, int key, int) const {
    return wiring.score(qk, row, key);
  }
  STEELKIT_FUNC bool sees(Row row, int key, int) const { return wiring.sees(row, key); }
};

template <typename Wiring>
struct Scoring : DirectScoring<Wiring> {};

// With an additive mask, in a tile of one head.
template <typename In, typename Shape, typename Inner, typename T, typename Mask, typename Out>
struct Scoring<attn::Attention<In, Shape, attn::ScoreBiased<Inner, T>, Mask, Out, false>>
    : DirectScoring<attn::Attention<In, Shape, attn::ScoreBiased<Inner, T>, Mask, Out, false>> {
  MaskPairs<T, Shape::BN> bias;

  STEELKIT_FUNC void load(attn::Indices top, attn::Indices bottom, int first, int lane) {
    bias.load(this->wiring.score_mod.bias, top, bottom, first, lane);
  }
  STEELKIT_FUNC float score(float qk, attn::Indices row, int, int i) const {
    return this->wiring.score_mod.with_bias(qk, row, bias.at(i)); // `Inner` reads no indices
  }
};

// With a boolean one.
template <typename In, typename Shape, typename Score, typename Out>
struct Scoring<attn::Attention<In, Shape, Score, attn::BandAnd<attn::BoolMask>, Out, false>>
    : DirectScoring<attn::Attention<In, Shape, Score, attn::BandAnd<attn::BoolMask>, Out, false>> {
  MaskPairs<bool, Shape::BN> visible;

  STEELKIT_FUNC void load(attn::Indices top, attn::Indices bottom, int first, int lane) {
    visible.load(this->wiring.mask.mask_mod.values, top, bottom, first, lane);
  }
  STEELKIT_FUNC bool sees(attn::Indices row, int key, int i) const {
    row.key = key;
    return visible.at(i) & sees_within(this->wiring.mask.band, row, this->wiring.in.sizes.keys);
  }
};

} // namespace steelkit::hopper
