// The vocabulary that wirings and layers share.
//
// A wiring describes work, in the same way for every layer. It has
//   Work                 the type of its tiles: a Tile
//   count()              how many tiles there are
//   tile(i)              one of them
//   span(tile, last)     the tile's K span after `last`, or after {} its first; empty at the end
//   kScaled              whether a span's scale can be other than 1
// A simdgroup's lanes call these together, with the same arguments.
// A layer's main loop does the work: run(wiring, epilogue, storage, worker).
//
// A wiring whose tiles all take their matrices from one Product may keep it as a member named
// `product`. Hopper's loop can then fetch by TMA, which needs the strides before the first tile.
//
// Layout: a tile's `a` and `b` are whole matrices, and its `out` starts at its own corner.
// Bounds: a wiring promises that its rows, cols and spans lie inside those.
#pragma once

#include <steelkit/core/implicit.h>
#include <steelkit/core/tensor.h>

namespace steelkit {

// A threadgroup computes BM x BN results, BK steps at a time, on WM x WN simdgroups. A gated
// product has two Sides, and so two sums for each result.
template <int BM_, int BN_, int BK_, int WM_, int WN_, int Sides = 1>
struct TileShape {
  STEELKIT_CONST int BM = BM_;
  STEELKIT_CONST int BN = BN_;
  STEELKIT_CONST int BK = BK_;
  STEELKIT_CONST int WM = WM_;
  STEELKIT_CONST int WN = WN_;
  STEELKIT_CONST int kSides = Sides;
  STEELKIT_CONST int kThreads = WM * WN * kLanes;

  static_assert(BM > 0 && BN > 0 && BK > 0 && WM > 0 && WN > 0, "tile sizes must be positive");
  static_assert(kThreads <= 1024, "WM * WN must be at most 32 simdgroups");
};

// The layouts of A (M x K) and B (K x N) to compile for.
template <Layout A_, Layout B_>
struct Layouts {
  STEELKIT_CONST Layout A = A_;
  STEELKIT_CONST Layout B = B_;
};

// A promise that every tile is whole along M or N, or every K span a multiple of BK. The edge
// code for that axis is then left out.
template <bool M_, bool N_, bool K_>
struct Aligned {
  STEELKIT_CONST bool M = M_;
  STEELKIT_CONST bool N = N_;
  STEELKIT_CONST bool K = K_;
};

// The half-open range [begin, end) of K, and a factor for its part of the sum.
struct Span {
  int begin;
  int end;
  float scale = 1;
  // A wiring's own note of what lies between `end` and `seen`, for its next call.
  int seen = 0;
  uint ahead = 0;

  STEELKIT_FUNC bool empty() const thread {
    return begin >= end;
  }

  STEELKIT_FUNC Span from(int k) const thread {
    return {greater(begin, k), end, scale};
  }
};

// out[r, c] = epilogue(sum over k of a[origin.row + r, k] * b[k, origin.col + c], origin + (r, c))
// for r < rows and c < cols, with k running over the wiring's spans, all of them within `depth`.
// Each operand is a View or, where no two strides describe it, an Implicit. B's type comes first.
template <
    typename T, typename U, int Axes, int Sides = 1, typename B_ = View<T>, typename A_ = View<T>>
struct Tile {
  using A = A_;
  using B = B_;
  using Result = U;
  STEELKIT_CONST int kAxes = Axes;
  STEELKIT_CONST bool kImplicit = IsImplicit<A>::kValue || IsImplicit<B>::kValue;

  A a;
  B b[Sides];
  Position<Axes> origin;
  int rows;
  int cols;
  Span depth;
  Output<U> out;
};

struct GridCell {
  int row;
  int col;
};

// The swizzle: tiles go down a band of `Band` rows, then across, so that threadgroups running
// together share a few blocks of A and of B in cache. The last band is shorter; none is padded.
template <int Band>
STEELKIT_FUNC GridCell swizzled(int index, int rows, int cols) {
  const uint band_size = uint(lesser(Band, rows)) * uint(cols);
  const Quotient band = divided(index, band_size);
  const int top = band.whole * Band;
  const Quotient within = divided(band.rest, lesser(Band, rows - top));
  return {top + int(within.rest), int(within.whole)};
}

// Whether so many of a wiring's tiles have few rows that a loop should keep a copy for those.
template <typename Wiring>
struct HasShortTiles {
  STEELKIT_CONST bool kValue = false;
};

} // namespace steelkit
