// The attention wiring: O = softmax(score_mod(Q K^T)) V, in tiles of BM rows that visit blocks of
// BN keys. A layer's loop does the work: run(wiring, storage, worker).
//
// A tile's rows are queries of one head. With `Grouped` they are the (query, head) pairs of all the
// heads that share K and V, so that decoding reads K and V once. With `splits` above 1, that many
// tiles divide the blocks of the same rows, as in Flash-Decoding, and a second launch merges them.
//
// Layout: operands are as in attn/operands.h, and results as in attn/softmax.h.
// Bounds: indices() and score() clamp a row or key that is past the last.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/attn/softmax.h>
#include <steelkit/core/tile.h>

namespace steelkit {
namespace attn {

// Rows [first, first + count) of one head, and one split of their keys.
struct ForwardTile {
  int batch;
  int kv_head;
  int head; // of the queries; the first of them, if they are grouped
  int first;
  int count;
  int split;
};

template <
    typename Operands_, typename Shape_, typename Score, typename Mask, typename Destination,
    bool Grouped>
struct Attention {
  using Operands = Operands_;
  using Shape = Shape_;
  using Result = typename Destination::Element;
  using Tile = ForwardTile;
  using Row = Indices;
  STEELKIT_CONST bool kGrouped = Grouped;
  STEELKIT_CONST bool kRagged = false; // as in kernels/attention_ragged.h
  STEELKIT_CONST int kPageSize = 0;

  Operands in;
  Score score_mod;
  Mask mask;
  Destination out;
  int splits;

  STEELKIT_FUNC int count() const thread {
    return matrices() * ceil_div(length(), Shape::BM) * splits;
  }

  // The last queries come first: under causality they have the most keys.
  STEELKIT_FUNC ForwardTile tile(int index) const thread {
    const int row_blocks = ceil_div(length(), Shape::BM);
    const GridCell cell = swizzled<32>(uint(index) / uint(splits), matrices(), row_blocks);
    const uint heads = Grouped ? in.sizes.kv_heads : in.sizes.heads;
    const uint head = uint(cell.row) % heads;
    const int first = (row_blocks - 1 - cell.col) * Shape::BM;
    return {
        int(uint(cell.row) / heads), int(Grouped ? head : head / uint(in.sizes.group())),
        int(head) * packed(), first, lesser(Shape::BM, length() - first),
        int(uint(index) % uint(splits))};
  }

  // The indices of a tile's row, at key 0. Rows past the last repeat it, and must not be stored.
  STEELKIT_FUNC Indices indices(ForwardTile tile, int row) const thread {
    const uint n = tile.first + (Shape::BM == 1 ? 0 : lesser(row, tile.count - 1));
    return {tile.batch, tile.head + int(n % uint(packed())), int(n / uint(packed())), 0};
  }

  // The blocks of keys that the tile visits. There may be none.
  STEELKIT_FUNC auto blocks(ForwardTile tile) const thread {
    const int last = indices(tile, Shape::BM).query;
    auto range = mask.template blocks<Shape::BN, false>(
        RowBlock{tile.batch, tile.head, indices(tile, 0).query, last, in.sizes.keys});
    const int per_split = ceil_div(range.end - range.begin, splits);
    range.begin = lesser(range.begin + tile.split * per_split, range.end);
    range.end = lesser(range.begin + per_split, range.end);
    return range;
  }

  // The tile's head of K or V.
  template <typename Array>
  STEELKIT_FUNC auto keys(const thread Array& array, ForwardTile tile) const thread {
    return head_of(array, tile.batch, tile.kv_head);
  }

  // A key past the last gets an arbitrary score. Its block is not full, so sees() masks it.
  STEELKIT_FUNC float score(float qk, Indices row, int key) const thread {
    return score_mod.apply(qk, {row.batch, row.head, row.query, lesser(key, in.sizes.keys - 1)});
  }

  STEELKIT_FUNC bool sees(Indices row, int key) const thread {
    return sees_within(mask, {row.batch, row.head, row.query, key}, in.sizes.keys);
  }

  STEELKIT_FUNC float softmax_scale() const thread { return score_mod.softmax_scale(); }

  STEELKIT_FUNC device Result* destination(ForwardTile tile, Indices row) const thread {
    return out.row(in.sizes, row, tile.split);
  }

  // The factor to apply to a row of O before storing it. See attn/softmax.h.
  STEELKIT_FUNC float
  finalize(ForwardTile tile, Indices row, Softmax softmax, bool is_writer) const thread {
    return out.finalize(in.sizes, row, tile.split, softmax, softmax_scale(), is_writer);
  }

 private:
  STEELKIT_FUNC int packed() const thread { return Grouped ? in.sizes.group() : 1; }
  STEELKIT_FUNC int length() const thread { return in.sizes.queries * packed(); }

  STEELKIT_FUNC int matrices() const thread {
    return in.sizes.batches * (Grouped ? in.sizes.kv_heads : in.sizes.heads);
  }
};

} // namespace attn
} // namespace steelkit
