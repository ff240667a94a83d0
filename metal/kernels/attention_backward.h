// The wiring of attention's gradients. With P the probabilities, recomputed from the statistics:
//
//   dS = P * (dO V^T - delta) * slope      dQ = dS K      dK = dS^T Q      dV = P^T dO
//
// One launch finds dQ. Another, with `ForKeys`, finds dK and dV on the transposed scores. So each
// sum has one owner, and needs no atomics. Both have the same form: a tile keeps BM rows of two
// arrays, and visits blocks of BN lines of two others.
//
//                 kept(0), kept(1)    visited(0), visited(1)    sums
//   for queries   Q, dO               K, V                      0: dQ
//   ForKeys       K, V                Q, dO                     0: dK, 1: dV
//
//   weights = weigh(kept(0) visited(0)^T, kept(1) visited(1)^T)
//   sums(0) += weights.slope visited(0),   sums(1) += weights.probability visited(1)
//
// A tile makes passes() over its blocks: one for each query head that shares it.
//
// Layout: arrays 0 are kDim wide, and arrays 1 kValueDim. Gradients are (batch, length, head, dim).
// Bounds: a loop may go past the last row or line, but must not store such a row.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/attn/softmax.h>
#include <steelkit/core/tile.h>

namespace steelkit {
namespace attn {

// Of a query. In memory they are (batch, head, query).
struct alignas(16) Statistics {
  float peak; // the highest logit
  float log2_total; // under the peak; infinite for a row with no visible key
  float delta; // dO . O, less the log-sum-exp's cotangent
  float unused;
};

struct Weights {
  float probability;
  float slope;
};

struct KeptRows {
  int batch;
  int head; // of the kept arrays
  int first;
  int count;
};

template <typename Operands_, typename Shape_, typename Score, typename Mask, bool ForKeys>
struct Backward {
  using Operands = Operands_;
  using Shape = Shape_;
  using T = typename Operands::Element;
  STEELKIT_CONST bool kForKeys = ForKeys;

  static_assert(Operands::kExtraDim == 0, "join the extra dims to q and k first");

  Operands in;
  Heads<T> cotangent;
  const device float* recorded; // Statistics
  Score function;
  Mask mask;
  device T* gradients[2]; // (batch, length, head, dim)

  STEELKIT_FUNC int count() const thread {
    return in.sizes.batches * heads() * ceil_div(rows(), Shape::BM);
  }

  // Under causality the first keys and the last queries have the most work, and come first.
  STEELKIT_FUNC KeptRows tile(int index) const thread {
    const int strips = ceil_div(rows(), Shape::BM);
    const GridCell cell = swizzled<32>(index, in.sizes.batches * heads(), strips);
    const int first = (ForKeys ? cell.col : strips - 1 - cell.col) * Shape::BM;
    return {
        int(uint(cell.row) / uint(heads())), int(uint(cell.row) % uint(heads())), first,
        lesser(Shape::BM, rows() - first)};
  }

  STEELKIT_FUNC int passes() const thread { return ForKeys ? in.sizes.group() : 1; }

  // There may be none.
  STEELKIT_FUNC auto blocks(KeptRows tile, int pass) const thread {
    const int last = tile.first + tile.count - 1;
    return mask.template blocks<Shape::BN, ForKeys>(
        Strip{tile.batch, query_head(tile, pass), tile.first, last, lines()});
  }

  STEELKIT_FUNC Heads<T> array(int which, bool of_keys) const thread {
    return of_keys ? (which ? in.v : in.k) : (which ? cotangent : in.q);
  }

  // These are the head's whole matrices.
  STEELKIT_FUNC View<T> kept(int which, KeptRows tile) const thread {
    const Heads<T> all = array(which, ForKeys);
    return head_of(all, tile.batch, tile.head);
  }

  STEELKIT_FUNC View<T> visited(int which, KeptRows tile, int pass) const thread {
    const Heads<T> all = array(which, !ForKeys);
    const int head = ForKeys ? query_head(tile, pass) : uint(tile.head) / uint(in.sizes.group());
    return head_of(all, tile.batch, head);
  }

  // Of a tile's row and a visited line. Past the last of either, it repeats that one.
  STEELKIT_FUNC Place place(KeptRows tile, int pass, int row, int line) const thread {
    const int own = tile.first + lesser(row, tile.count - 1);
    const int other = lesser(line, lines() - 1);
    return {tile.batch, query_head(tile, pass), ForKeys ? other : own, ForKeys ? own : other};
  }

  STEELKIT_FUNC Statistics statistics(Place at) const thread {
    const long index = (long(at.batch) * in.sizes.heads + at.head) * in.sizes.queries + at.query;
    return reinterpret_cast<const device Statistics*>(recorded)[index];
  }

  STEELKIT_FUNC Weights weigh(float qk, float dp, Place at, Statistics row) const thread {
    const float below = STEELKIT_EXACT(fma)(function.apply(qk, at), function.factor(), -row.peak);
    const float p = metal::fast::exp2(STEELKIT_EXACT(fma)(below, kLog2E, -row.log2_total));
    return {p, p * (dp - row.delta) * function.slope(qk, at)};
  }

  // In a block that is not whole, weights that fail this are to be replaced by zeros.
  STEELKIT_FUNC bool sees(Place at, int line) const thread {
    const bool seen = mask.sees(at);
    return seen && line < lines();
  }

  // Where a row of sums goes, adjacent and aligned. Only rows below the tile's count are stored.
  STEELKIT_FUNC device T* destination(int which, KeptRows tile, int row) const thread {
    const long index = (long(tile.batch) * rows() + tile.first + row) * heads() + tile.head;
    return gradients[which] + index * (which ? Operands::kValueDim : Operands::kDim);
  }

 private:
  STEELKIT_FUNC int heads() const thread { return ForKeys ? in.sizes.kv_heads : in.sizes.heads; }
  STEELKIT_FUNC int rows() const thread { return ForKeys ? in.sizes.keys : in.sizes.queries; }
  STEELKIT_FUNC int lines() const thread { return ForKeys ? in.sizes.queries : in.sizes.keys; }

  STEELKIT_FUNC int query_head(KeptRows tile, int pass) const thread {
    return tile.head * passes() + pass;
  }
};

} // namespace attn
} // namespace steelkit
