// The wiring of attention's backward pass. As in FlashAttention, it recomputes P from the forward
// pass's log-sum-exp, and takes delta = rowsum(dO * O) from attention_preprocess.h:
//
//   S  = Q K^T       P  = exp(score_mod(S) - lse)             dQ = dS K      dK = dS^T Q
//   dP = dO V^T      dS = P * (dP - delta) * score_mod'(S)    dV = P^T dO
//
// One launch finds dQ. Another, with `ForKeys`, finds dK and dV on the transposed scores. So each
// gradient has one owner, and needs no atomics. Both launches run the same loop: BM rows of two
// arrays stay resident, while blocks of BN rows of the other two stream past them.
//
//              resident 0, 1    streamed 0, 1    gradient 0, 1
//   for dQ     Q, dO            K, V             dQ, none
//   ForKeys    K, V             Q, dO            dK, dV
//
//   S  = resident0 streamed0^T      gradient0 += dS streamed0
//   dP = resident1 streamed1^T      gradient1 += P streamed1
//
// So a row of S is a resident row, and a column of S is a streamed one. The loops' comments give
// the untransposed equations, without score_mod. With `ForKeys`, a tile makes one pass over its
// blocks for each query head that shares its keys.
//
// Layout: arrays 0 are kDim wide, and arrays 1 kValueDim. Gradients are (batch, length, head, dim).
// Bounds: a loop may go past the last row or column of S, but must not store such a row.
#pragma once

#include <steelkit/attn/ranges.h>
#include <steelkit/attn/softmax.h>
#include <steelkit/core/tile.h>

namespace steelkit {
namespace attn {

// What the backward pass needs to know of one query. In memory they are (batch, head, query).
struct alignas(16) RowStats {
  float row_max; // the largest logit
  float log2_row_sum; // lse = row_max + log(row_sum); +inf for a row with no visible key
  float delta; // dO . O - d lse
  float unused;
};

// One element each of P and dS.
struct ScoreGrads {
  float p;
  float ds;
};

struct BackwardTile {
  int batch;
  int head; // of the resident arrays
  int first;
  int count;
};

template <typename Operands_, typename Shape_, typename Score, typename Mask, bool ForKeys>
struct Backward {
  using Operands = Operands_;
  using Shape = Shape_;
  using T = typename Operands::Element;
  STEELKIT_CONST bool kForKeys = ForKeys;
  STEELKIT_CONST bool kRagged = IsRanged<Mask>::kValue;

  static_assert(Operands::kExtraDim == 0, "join the extra dims to q and k first");

  Operands in;
  Heads<T> d_out;
  const device float* stats; // RowStats
  Score score_mod;
  Mask mask;
  device T* gradients[2]; // (batch, length, head, dim)

  STEELKIT_FUNC int count() const thread {
    return in.sizes.batches * heads() * ceil_div(rows(), Shape::BM);
  }

  // Under causality the first keys and the last queries have the most work, and come first.
  STEELKIT_FUNC BackwardTile tile(int index) const thread {
    const int row_blocks = ceil_div(rows(), Shape::BM);
    const GridCell cell = swizzled<32>(index, in.sizes.batches * heads(), row_blocks);
    const int first = (ForKeys ? cell.col : row_blocks - 1 - cell.col) * Shape::BM;
    return {
        int(uint(cell.row) / uint(heads())), int(uint(cell.row) % uint(heads())), first,
        lesser(Shape::BM, rows() - first)};
  }

  STEELKIT_FUNC int passes() const thread { return ForKeys ? in.sizes.group() : 1; }

  // The blocks that stream past the tile in one pass. There may be none.
  STEELKIT_FUNC auto blocks(BackwardTile tile, int pass) const thread {
    const int last = tile.first + tile.count - 1;
    return mask.template blocks<Shape::BN, ForKeys>(
        RowBlock{tile.batch, query_head(tile, pass), tile.first, last, cols()});
  }

  STEELKIT_FUNC Heads<T> array(int which, bool of_keys) const thread {
    return of_keys ? (which ? in.v : in.k) : (which ? d_out : in.q);
  }

  // resident() and streamed() return the head's matrix, from its first row.
  STEELKIT_FUNC View<T> resident(int which, BackwardTile tile) const thread {
    if constexpr (kRagged && ForKeys) {
      // A tile outside its range has no blocks. One query, repeated, stands in for its keys.
      const RangedBand range = mask.of(tile.batch);
      if (greater(tile.first, range.begin) >= lesser(tile.first + tile.count, range.end)) {
        const View<T> queries = array(which, false).first;
        return {queries.data, 0, queries.col_stride, rows(), queries.cols};
      }
    }
    const Heads<T> all = array(which, ForKeys);
    return head_of(all, tile.batch, tile.head);
  }

  STEELKIT_FUNC View<T> streamed(int which, BackwardTile tile, int pass) const thread {
    const Heads<T> all = array(which, !ForKeys);
    const int head = ForKeys ? query_head(tile, pass) : uint(tile.head) / uint(in.sizes.group());
    if constexpr (kRagged && !ForKeys) {
      return cut(head_of(all, tile.batch, head), mask.of(tile.batch).end);
    } else {
      return head_of(all, tile.batch, head);
    }
  }

  // The indices of the score at (row, col). A row or column past the last repeats it.
  STEELKIT_FUNC Indices indices(BackwardTile tile, int pass, int row, int col) const thread {
    const int i = tile.first + lesser(row, tile.count - 1);
    const int j = lesser(col, cols() - 1);
    return {tile.batch, query_head(tile, pass), ForKeys ? j : i, ForKeys ? i : j};
  }

  STEELKIT_FUNC RowStats row_stats(Indices at) const thread {
    return reinterpret_cast<const device RowStats*>(stats)[lse_index(in.sizes, at)];
  }

  // P = exp(score_mod(S) - lse),  dS = P * (dP - delta) * score_mod'(S)
  STEELKIT_FUNC ScoreGrads
  softmax_backward(float qk, float dp, Indices at, RowStats row) const thread {
    const float shifted =
        STEELKIT_EXACT(fma)(score_mod.apply(qk, at), score_mod.softmax_scale(), -row.row_max);
    const float p = metal::fast::exp2(STEELKIT_EXACT(fma)(shifted, kLog2E, -row.log2_row_sum));
    return {p, p * (dp - row.delta) * score_mod.derivative(qk, at)};
  }

  // In a block that is not full, the loop must zero P and dS wherever this is false.
  STEELKIT_FUNC bool sees(Indices at, int col) const thread {
    const bool seen = mask.sees(at);
    return seen && col < cols();
  }

  // Where a row of a gradient goes, adjacent and aligned. `row` must be below the tile's count.
  STEELKIT_FUNC device T* destination(int which, BackwardTile tile, int row) const thread {
    const long index = (long(tile.batch) * rows() + tile.first + row) * heads() + tile.head;
    return gradients[which] + index * (which ? Operands::kValueDim : Operands::kDim);
  }

 private:
  STEELKIT_FUNC int heads() const thread { return ForKeys ? in.sizes.kv_heads : in.sizes.heads; }
  STEELKIT_FUNC int rows() const thread { return ForKeys ? in.sizes.keys : in.sizes.queries; }
  STEELKIT_FUNC int cols() const thread { return ForKeys ? in.sizes.queries : in.sizes.keys; }

  STEELKIT_FUNC int query_head(BackwardTile tile, int pass) const thread {
    return tile.head * passes() + pass;
  }
};

} // namespace attn
} // namespace steelkit
