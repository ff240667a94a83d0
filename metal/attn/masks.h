// Masks: which keys a query sees, and so which blocks a tile has to visit. A mask has
//   sees(at)                         whether the query sees the key
//   blocks<Size, OfQueries>(rows)    the blocks of Size keys that a RowBlock of queries may see;
//                                    with OfQueries, the blocks of queries for a RowBlock of keys
// The result of blocks() has `begin`, `end`, and at(j), which gives a Block for j between them.
//
// Layout: an array mask is (batch, head, query, key), with any strides.
// Bounds: sees() needs indices inside the score matrix. sees_within() also takes a later key.
#pragma once

#include <steelkit/attn/operands.h>

namespace steelkit {
namespace attn {

// Rows `first` to `last` of a head's score matrix, or of its transpose. Each is `length` long.
struct RowBlock {
  int batch;
  int head;
  int first;
  int last;
  int length;
};

struct Block {
  int first; // its first column, which is inside the matrix
  bool is_full; // all of it is inside the matrix and visible, so it needs no masking
};

// Adjacent blocks. The full ones lie within columns [full_from, full_to).
template <int Size>
struct BlockRange {
  int begin;
  int end;
  int full_from;
  int full_to;

  STEELKIT_FUNC Block at(int j) const thread {
    return {j * Size, j * Size >= full_from && j * Size + Size <= full_to};
  }
};

// A query sees a key if low <= key - query <= high. That covers causal and sliding-window masks.
struct BandMask {
  int low;
  int high;

  // The last query lines up with the last key, and sees this far behind and ahead of it.
  // The lengths, `behind` and `ahead` are at most 2^29.
  static STEELKIT_FUNC BandMask of(Sizes sizes, int behind, int ahead) {
    return {sizes.keys - sizes.queries - behind, sizes.keys - sizes.queries + ahead};
  }

  STEELKIT_FUNC bool sees(Indices at) const thread {
    return uint(at.key - at.query - low) <= uint(high - low);
  }

  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockRange<Size> blocks(RowBlock rows) const thread {
    const int left = OfQueries ? -high : low;
    const int right = (OfQueries ? -low : high) + 1;
    const int from = greater(rows.first + left, 0);
    const int to = lesser(rows.last + right, rows.length);
    return {
        from / Size,
        from < to ? ceil_div(to, Size) : from / Size,
        rows.last + left,
        lesser(rows.first + right, rows.length)};
  }
};

// mask.sees(at), for a key that may be past the last of `keys`.
template <typename Mask>
STEELKIT_FUNC bool sees_within(const thread Mask& mask, Indices at, int keys) {
  const bool seen = mask.sees({at.batch, at.head, at.query, lesser(at.key, keys - 1)});
  return seen && at.key < keys;
}

// For a band this is one comparison, since `from` and `to` are the same along a row.
STEELKIT_FUNC bool sees_within(const thread BandMask& band, Indices at, int keys) {
  const int from = at.query + band.low;
  const int to = greater(from, lesser(at.query + band.high + 1, keys));
  return uint(at.key - from) < uint(to - from);
}

// The intersection of a band and a mask_mod, which has only sees(at). Only the band skips blocks.
template <typename MaskMod>
struct BandAnd {
  BandMask band;
  MaskMod mask_mod;

  STEELKIT_FUNC bool sees(Indices at) const thread {
    const bool passes = mask_mod.sees(at); // first, so that its loads wait for no branch
    return passes && band.sees(at);
  }

  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockRange<Size> blocks(RowBlock rows) const thread {
    const BlockRange<Size> range = band.blocks<Size, OfQueries>(rows);
    return {range.begin, range.end, 0, 0};
  }
};

// A boolean array, as a mask_mod.
struct BoolMask {
  Heads<bool> values;

  STEELKIT_FUNC bool sees(Indices at) const thread {
    return *head_of(values, at.batch, at.head).at(at.query, at.key);
  }
};

} // namespace attn
} // namespace steelkit
