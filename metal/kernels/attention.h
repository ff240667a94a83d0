// The attention wiring: softmax(score(Q K^T)) V, in tiles of BM rows that visit blocks of BN keys.
//
// A tile's rows are queries of one head. With `Grouped` they are the (query, head) pairs of all the
// heads that share K and V, so that a few queries read those once. Each of `parts` tiles takes its
// share of the blocks. A layer's loop does the work: run(wiring, storage, worker).
//
// Layout: operands are as in attn/operands.h, and results as in attn/softmax.h.
// Bounds: place() and score() clamp a row or key that is past the last.
#pragma once

#include <steelkit/attn/masks.h>
#include <steelkit/attn/softmax.h>
#include <steelkit/core/tile.h>

namespace steelkit {
namespace attn {

struct Rows {
  int batch;
  int kv_head;
  int head; // of the queries; the first of them, if they are grouped
  int first;
  int count;
  int part;
};

template <
    typename Operands_, typename Shape_, typename Score, typename Mask, typename Destination,
    bool Grouped>
struct Attention {
  using Operands = Operands_;
  using Shape = Shape_;
  using Result = typename Destination::Element;
  STEELKIT_CONST bool kGrouped = Grouped;

  Operands in;
  Score function;
  Mask mask;
  Destination out;
  int parts;

  STEELKIT_FUNC int count() const thread {
    return matrices() * ceil_div(length(), Shape::BM) * parts;
  }

  // The last queries come first: under causality they have the most keys.
  STEELKIT_FUNC Rows tile(int index) const thread {
    const int strips = ceil_div(length(), Shape::BM);
    const GridCell cell = swizzled<32>(uint(index) / uint(parts), matrices(), strips);
    const uint heads = Grouped ? in.sizes.kv_heads : in.sizes.heads;
    const uint head = uint(cell.row) % heads;
    const int first = (strips - 1 - cell.col) * Shape::BM;
    return {
        int(uint(cell.row) / heads), int(Grouped ? head : head / uint(in.sizes.group())),
        int(head) * packed(), first, lesser(Shape::BM, length() - first),
        int(uint(index) % uint(parts))};
  }

  // Of a tile's row, at key 0. Rows past the last repeat it, and must not be stored.
  STEELKIT_FUNC Place place(Rows tile, int row) const thread {
    const uint n = tile.first + (Shape::BM == 1 ? 0 : lesser(row, tile.count - 1));
    return {tile.batch, tile.head + int(n % uint(packed())), int(n / uint(packed())), 0};
  }

  // There may be none.
  STEELKIT_FUNC auto blocks(Rows tile) const thread {
    const int last = place(tile, Shape::BM).query;
    auto found = mask.template blocks<Shape::BN, false>(
        Strip{tile.batch, tile.head, place(tile, 0).query, last, in.sizes.keys});
    const int share = ceil_div(found.end - found.begin, parts);
    found.begin = lesser(found.begin + tile.part * share, found.end);
    found.end = lesser(found.begin + share, found.end);
    return found;
  }

  // A key past the last gets some score. In a block that is not whole, sees() hides it.
  STEELKIT_FUNC float score(float qk, Place row, int key) const thread {
    return function.apply(qk, {row.batch, row.head, row.query, lesser(key, in.sizes.keys - 1)});
  }

  STEELKIT_FUNC bool sees(Place row, int key) const thread {
    return sees_within(mask, {row.batch, row.head, row.query, key}, in.sizes.keys);
  }

  STEELKIT_FUNC float factor() const thread { return function.factor(); }

  STEELKIT_FUNC device Result* destination(Rows tile, Place row) const thread {
    return out.row(in.sizes, row, tile.part);
  }

  // What to multiply a row's sums by, once its total is complete. One thread `records` it.
  STEELKIT_FUNC float close(Rows tile, Place row, Softmax softmax, bool records) const thread {
    return out.close(in.sizes, row, tile.part, softmax, factor(), records);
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
