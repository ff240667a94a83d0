// The masked wiring: A, B and the result are cut into Block x Block squares, and each square is
// multiplied by its entry in a mask. A tile's spans are the K blocks that no zero entry hides, so
// the others are neither loaded nor multiplied.
//
// Layout: masks have any strides, and the result is contiguous (batch, M, N).
// Bounds: a mask needs an entry for every square, ragged ones included.
#pragma once

#include <steelkit/core/product.h>

namespace steelkit {

struct NoMask {
  STEELKIT_CONST bool kPresent = false;
  STEELKIT_CONST bool kScales = false;

  template <int Axes>
  STEELKIT_FUNC float operator[](Position<Axes>) const thread {
    return 1;
  }
};

// One entry for each square: of bool, or of a floating-point type that scales it.
template <typename Entry, int Axes>
struct BlockMask {
  STEELKIT_CONST bool kPresent = true;
  STEELKIT_CONST bool kScales = sizeof(Entry) > 1;

  Tensor<Entry, Axes> entries;

  STEELKIT_FUNC float operator[](Position<Axes> at) const thread {
    return float(entries.get(at));
  }
};

template <
    typename Operands, typename U, typename Shape, int Band,
    int Block, typename OutMask, typename LeftMask, typename RightMask>
struct Masked {
  using Work = typename Operands::template TileOf<U>;
  STEELKIT_CONST bool kScalesBlocks = LeftMask::kScales || RightMask::kScales;
  STEELKIT_CONST bool kScaled = kScalesBlocks || OutMask::kScales;

  static_assert(
      Block % Shape::BM == 0 || !(OutMask::kPresent || LeftMask::kPresent),
      "BM must divide the block size of a mask on the rows");
  static_assert(
      Block % Shape::BN == 0 || !(OutMask::kPresent || RightMask::kPresent),
      "BN must divide the block size of a mask on the columns");

  Operands product;
  device U* result; // contiguous (batch, M, N)
  OutMask out;
  LeftMask left;
  RightMask right;

  STEELKIT_FUNC int count() const thread {
    return product.template tiles<Shape>();
  }

  STEELKIT_FUNC Work tile(int index) const thread {
    Work tile = product.template tile<Shape, Band>(index, result);
    if (entry(out, tile, tile.origin.row, tile.origin.col) == 0) {
      tile.depth.end = 0;
    }
    return tile;
  }

  // Reads the masks for 32 blocks at a time. Bit i of `live` is for the ith block from k.
  STEELKIT_FUNC Span span(const thread Work& tile, Span last) const thread {
    int k = last.end;
    int seen = last.seen;
    uint live = last.ahead;
    for (; live == 0 && seen < tile.depth.end; seen += kLanes * Block) {
      k = seen;
      const int mine = k + this_lane() * Block;
      const bool inside = mine < tile.depth.end;
      live = ballot(inside && factor(tile, mine) != 0);
    }
    if (live == 0) {
      return {};
    }
    const int begin = k + metal::ctz(live) * Block;
    live >>= metal::ctz(live);
    // Neighbouring blocks join into one span, unless each has a scale of its own.
    const int blocks = kScalesBlocks ? 1 : metal::ctz(~live);
    const int end = begin + blocks * Block;
    const float weight = kScaled ? scale(tile, begin) : 1;
    return {begin, lesser(end, tile.depth.end), weight, seen, live >> 1 >> (blocks - 1)};
  }

  STEELKIT_FUNC float scale(const thread Work& tile, int k) const thread {
    return entry(out, tile, tile.origin.row, tile.origin.col) * factor(tile, k);
  }

  STEELKIT_FUNC float factor(const thread Work& tile, int k) const thread {
    return entry(left, tile, tile.origin.row, k) * entry(right, tile, k, tile.origin.col);
  }

  // The entry for the square that holds (row, col) of the mask's matrix.
  template <typename Mask>
  static STEELKIT_FUNC float
  entry(const thread Mask& mask, const thread Work& tile, uint row, uint col) {
    return mask[tile.origin.placed(row / Block, col / Block)];
  }
};

} // namespace steelkit
