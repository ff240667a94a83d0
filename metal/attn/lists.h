// A block mask: lists of the blocks that hold something visible, and a test for within them.
//
// Layout: (batch, head, row, 1 + columns) of int, contiguous. A batch or head axis of 1
// broadcasts. A row serves every strip that starts within its `Height` lines, and holds
//
//   the summed widths of its live blocks, then for each of them in order: first | whole
//
// Blocks are `Width` wide, except that the matrix's edge may cut the last one short. Both sizes are
// powers of two, and no smaller than a kernel's tile, which takes a listed block in pieces.
//
// Bounds: the lists are trusted. Each must name only blocks of the matrix.
#pragma once

#include <steelkit/attn/masks.h>

namespace steelkit {
namespace attn {

template <int Size, int Width>
struct BlockList {
  static_assert(Width % Size == 0, "a listed block must be a whole number of pieces");

  int begin;
  int end;
  const device int* entries;
  int length;

  STEELKIT_FUNC Block at(int j) const thread {
    constexpr uint kPieces = Width / Size;
    const int entry = entries[uint(j) / kPieces];
    const int first = (entry & ~1) + int(uint(j) % kPieces) * Size;
    return {first, (entry & 1) != 0 && first + Size <= length};
  }
};

template <typename Test, int Height, int Width>
struct Listed {
  Test test;
  const device int* lists;
  int batches;
  int heads;
  int rows;
  int row_size;

  static STEELKIT_FUNC Listed of(Test test, const device int* lists, const constant int* shape) {
    return {test, lists, shape[0], shape[1], shape[2], shape[3]};
  }

  STEELKIT_FUNC bool sees(Place at) const thread { return test.sees(at); }

  // For strips of keys, the lists are those of the transposed matrix.
  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockList<Size, Width> blocks(Strip strip) const thread {
    const int matrix = lesser(strip.batch, batches - 1) * heads + lesser(strip.head, heads - 1);
    const device int* row = lists + (long(matrix) * rows + uint(strip.first) / Height) * row_size;
    return {0, int((uint(row[0]) + Size - 1) / Size), row + 1, strip.length};
  }
};

// The test is a traced one, which takes any key.
template <typename Test, int Height, int Width>
STEELKIT_FUNC bool sees_within(const thread Listed<Test, Height, Width>& mask, Place at, int keys) {
  const bool seen = mask.sees(at);
  return seen && at.key < keys;
}

} // namespace attn
} // namespace steelkit
