// FlexAttention's block mask: lists of the blocks that are not empty, and the mask_mod that decides
// within the partial ones.
//
// Layout: (batch, head, row, 1 + columns) of int, contiguous. A batch or head axis of 1
// broadcasts. One list serves every tile that starts within its `Height` rows of the score matrix.
// It holds the total width of its blocks, and then `first | is_full` for each of them in order.
//
// Blocks are `Width` wide, except that the matrix's edge may cut the last one short. Both sizes are
// powers of two, and no smaller than a kernel's tile, so a listed block may take several steps.
//
// Bounds: the lists are trusted. Each must name only blocks of the matrix.
#pragma once

#include <steelkit/attn/masks.h>

namespace steelkit {
namespace attn {

template <int Size, int Width>
struct BlockList {
  static_assert(Width % Size == 0, "BN must divide the width of a listed block");

  int begin;
  int end;
  const device int* entries;
  int length;

  STEELKIT_FUNC Block at(int j) const thread {
    constexpr uint kSteps = Width / Size;
    const int entry = entries[uint(j) / kSteps];
    const int first = (entry & ~1) + int(uint(j) % kSteps) * Size;
    return {first, (entry & 1) != 0 && first + Size <= length};
  }
};

template <typename MaskMod, int Height, int Width>
struct BlockMask {
  MaskMod mask_mod;
  const device int* lists;
  int batches;
  int heads;
  int row_count;
  int row_size;

  static STEELKIT_FUNC BlockMask
  of(MaskMod mask_mod, const device int* lists, const constant int* shape) {
    return {mask_mod, lists, shape[0], shape[1], shape[2], shape[3]};
  }

  STEELKIT_FUNC bool sees(Indices at) const thread { return mask_mod.sees(at); }

  // When the rows are keys, the lists are those of the transposed matrix.
  template <int Size, bool OfQueries>
  STEELKIT_FUNC BlockList<Size, Width> blocks(RowBlock rows) const thread {
    const int matrix = lesser(rows.batch, batches - 1) * heads + lesser(rows.head, heads - 1);
    const device int* row =
        lists + (long(matrix) * row_count + uint(rows.first) / Height) * row_size;
    return {0, int((uint(row[0]) + Size - 1) / Size), row + 1, rows.length};
  }
};

// A traced mask_mod is safe for any key, so the key needs no clamp.
template <typename MaskMod, int Height, int Width>
STEELKIT_FUNC bool
sees_within(const thread BlockMask<MaskMod, Height, Width>& mask, Indices at, int keys) {
  const bool seen = mask.sees(at);
  return seen && at.key < keys;
}

} // namespace attn
} // namespace steelkit
