// Key ranges: a sequence sees only its keys [begin, end), and the others are not read. Its blocks
// start at its first key, and its K and V are cut off after the last, so the loads' own clamps do
// the rest.
//
// Layout: ranges are (batch, 2) of int, contiguous.
// Bounds: a range may hold anything. It is clamped to the keys.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/quant/tensor.h>

namespace steelkit {
namespace attn {

// `count` adjacent blocks from column `first`. The full ones lie within [full_from, full_to).
struct BlockSpan {
  int first;
  int count;
  int full_from;
  int full_to;
};

// A span, in the form that a loop takes its blocks in.
template <int Size>
struct SpannedBlocks {
  int begin;
  int end;
  BlockSpan span;

  static STEELKIT_FUNC SpannedBlocks of(BlockSpan span, bool may_be_full) {
    span.full_to = may_be_full ? span.full_to : 0;
    return {0, span.count, span};
  }

  STEELKIT_FUNC Block at(int j) const thread {
    const int first = span.first + j * Size;
    return {first, first >= span.full_from && first + Size <= span.full_to};
  }
};

// The part of a band that lies within columns [begin, end).
struct RangedBand {
  BandMask band;
  int begin;
  int end;

  // A row sees the columns [from, to).
  STEELKIT_FUNC int from(int row) const thread { return greater(row + band.low, begin); }
  STEELKIT_FUNC int to(int row) const thread { return lesser(row + band.high + 1, end); }

  // What rows `first` to `last` see. It starts at a multiple of `alignment`, a power of two.
  STEELKIT_FUNC BlockSpan span(int first, int last, int size, int alignment) const thread {
    const int start = from(first) & -alignment;
    const int count = from(first) < to(last) ? ceil_div(to(last) - start, size) : 0;
    return {start, count, from(last), to(first)};
  }
};

struct KeyRanges {
  const device int* ranges;
  int keys;

  STEELKIT_FUNC RangedBand within(BandMask band, int batch) const thread {
    const int begin = lesser(greater(ranges[2 * long(batch)], 0), keys);
    return {band, begin, lesser(greater(ranges[2 * long(batch) + 1], begin), keys)};
  }
};

// The first `rows` rows of a matrix.
template <typename T>
STEELKIT_FUNC View<T> cut(View<T> matrix, int rows) {
  return {matrix.data, matrix.row_stride, matrix.col_stride, rows, matrix.cols};
}

template <typename Format>
STEELKIT_FUNC QuantizedView<Format> cut(QuantizedView<Format> matrix, int rows) {
  return {cut(matrix.words, rows), cut(matrix.scales, rows), cut(matrix.biases, rows)};
}

// The mask_mod of a call that has none.
struct AllKeys {
  STEELKIT_FUNC bool sees(Indices) const thread { return true; }
};

template <typename MaskMod>
STEELKIT_FUNC constexpr bool sees_all(const thread MaskMod&) { return false; }
STEELKIT_FUNC constexpr bool sees_all(const thread AllKeys&) { return true; }

// The backward pass's mask: the intersection of the ranges, a band and a mask_mod.
template <typename MaskMod>
struct RangedMask {
  KeyRanges ranges;
  BandMask band;
  MaskMod mask_mod;

  STEELKIT_FUNC RangedBand of(int batch) const thread { return ranges.within(band, batch); }

  STEELKIT_FUNC bool sees(Indices at) const thread {
    const bool passes = mask_mod.sees(at);
    const RangedBand own = of(at.batch);
    return passes && uint(at.key - own.begin) < uint(own.end - own.begin) && band.sees(at);
  }

  template <int Size, bool OfQueries>
  STEELKIT_FUNC SpannedBlocks<Size> blocks(RowBlock rows) const thread {
    const RangedBand own = of(rows.batch);
    if (!OfQueries) {
      return SpannedBlocks<Size>::of(own.span(rows.first, rows.last, Size, 1), sees_all(mask_mod));
    }
    // Only the keys in range have queries, and a tile with any others has no full block.
    const int first = greater(rows.first, own.begin), last = lesser(rows.last, own.end - 1);
    const RangedBand transposed = {{-band.high, -band.low}, 0, first <= last ? rows.length : 0};
    const bool is_inside = first == rows.first && last == rows.last;
    return SpannedBlocks<Size>::of(
        transposed.span(first, last, Size, 1), is_inside && sees_all(mask_mod));
  }
};

template <typename Mask>
struct IsRanged {
  STEELKIT_CONST bool kValue = false;
};

template <typename MaskMod>
struct IsRanged<RangedMask<MaskMod>> {
  STEELKIT_CONST bool kValue = true;
};

} // namespace attn
} // namespace steelkit
