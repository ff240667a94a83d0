// Masks: which keys a query sees, and so which blocks a tile has to visit. A mask has
//   sees(at)                          for a place inside the score matrix
//   blocks<Size, OfQueries>(strip)    the blocks of Size keys that a strip of queries may see;
//                                     with OfQueries, those of queries for a strip of keys
// Blocks have `begin`, `end`, and at(j) for j between them.
//
// Layout: an array mask is (batch, head, query, key), with any strides.
// Bounds: sees() does not test its place. sees_within() also takes a key past the last.
#pragma once

#include <steelkit/attn/operands.h>

namespace steelkit {
namespace attn {

// Rows `first` to `last` of a head's score matrix, or of its transpose. Each is `length` long.
struct Strip {
  int batch;
  int head;
  int first;
  int last;
  int length;
};

struct Block {
  int first; // a multiple of the block's size, and below the strip's length
  bool whole; // it lies inside the matrix, and nothing in it is hidden
};

// Adjacent blocks. The whole ones lie within [clear_from, clear_to).
template <int Size>
struct BlockRange {
  int begin;
  int end;
  int clear_from;
  int clear_to;

  STEELKIT_FUNC Block at(int j) const thread {
    return {j * Size, j * Size >= clear_from && j * Size + Size <= clear_to};
  }
};

// Sees where low <= key - query <= high: causality, a window, both or neither.
struct Band {
  int low;
  int high;

  // The last query lines up with the last key, and sees this far behind and ahead of it.
  // Lengths and reaches are at most 2^29.
  static STEELKIT_FUNC Band of(Sizes sizes, int behind, int ahead) {
    return {sizes.keys - sizes.queries - behind, sizes.keys - sizes.queries + ahead};
  }

  STEELKIT_FUNC bool sees(Place at) const thread {
    return uint(at.key - at.query - low) <= uint(high - low);
  }

  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockRange<Size> blocks(Strip strip) const thread {
    const int left = OfQueries ? -high : low;
    const int right = (OfQueries ? -low : high) + 1;
    const int from = greater(strip.first + left, 0);
    const int to = lesser(strip.last + right, strip.length);
    return {
        from / Size,
        from < to ? ceil_div(to, Size) : from / Size,
        strip.last + left,
        lesser(strip.first + right, strip.length)};
  }
};

// mask.sees(at), for a key that may be past the last of `keys`.
template <typename Mask>
STEELKIT_FUNC bool sees_within(const thread Mask& mask, Place at, int keys) {
  const bool seen = mask.sees({at.batch, at.head, at.query, lesser(at.key, keys - 1)});
  return seen && at.key < keys;
}

// A band makes one comparison of it: the rest is the same along a row.
STEELKIT_FUNC bool sees_within(const thread Band& band, Place at, int keys) {
  const int from = at.query + band.low;
  const int to = greater(from, lesser(at.query + band.high + 1, keys));
  return uint(at.key - from) < uint(to - from);
}

// Sees what both a band and a test with sees(at) do. Only the band skips blocks.
template <typename Test>
struct Tested {
  Band band;
  Test test;

  STEELKIT_FUNC bool sees(Place at) const thread {
    const bool passes = test.sees(at); // first, so that its loads wait for no branch
    return passes && band.sees(at);
  }

  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockRange<Size> blocks(Strip strip) const thread {
    const BlockRange<Size> range = band.blocks<Size, OfQueries>(strip);
    return {range.begin, range.end, 0, 0};
  }
};

// The test of a boolean array.
struct Marked {
  Heads<bool> marks;

  STEELKIT_FUNC bool sees(Place at) const thread {
    return *head_of(marks, at.batch, at.head).at(at.query, at.key);
  }
};

} // namespace attn
} // namespace steelkit
