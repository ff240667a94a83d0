// The attention wiring for a ragged batch, whose sequences have lengths that only the device knows.
// It gives the loops what kernels/attention.h does, but its tiles are the items of a work list,
// once for each head, and its keys come from a source:
//
//   PaddedKeys    a range of the sequence's own matrix
//   PagedKeys     pages of a pool, through the sequence's block table
//
// Layout: operands are as in attn/operands.h. With pages, Q is one batch that has all the tokens.
// Bounds: the list is trusted. indices(), score() and sees() clamp a row or key past the last.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/attn/work_list.h>

namespace steelkit {
namespace attn {

struct PaddedKeys {
  STEELKIT_CONST int kPageSize = 0;

  template <typename Array>
  STEELKIT_FUNC auto of(const thread Array& array, int batch, int head, int, int end) const thread {
    return cut(head_of(array, batch, head), end);
  }
};

template <int PageSize>
struct PagedKeys {
  STEELKIT_CONST int kPageSize = PageSize;

  const device int* tables;
  int most_pages;
  int pages;

  template <typename Array>
  STEELKIT_FUNC PagedView<Array, PageSize>
  of(const thread Array& pool, int sequence, int head, int begin, int end) const thread {
    return {pool, pages, head, tables + long(sequence) * most_pages, begin, end, 0};
  }
};

// As a ForwardTile. What a loop needs only before or after its blocks stays in the item.
struct RaggedTile {
  int batch;
  int kv_head;
  int head;
  int first;
  int count;
  const device WorkItem* item;
};

// A query, which sees `count` keys from key `from` on, besides any mask_mod.
struct RaggedRow {
  int batch;
  int head;
  int query;
  int from;
  int count;

  STEELKIT_FUNC Indices at(int key) const thread { return {batch, head, query, key}; }
};

template <
    typename Operands_, typename Shape_, typename Score, typename MaskMod, typename Destination,
    bool Grouped, typename Keys>
struct RaggedAttention {
  using Operands = Operands_;
  using Shape = Shape_;
  using Result = typename Destination::Element;
  using Tile = RaggedTile;
  using Row = RaggedRow;
  STEELKIT_CONST bool kGrouped = Grouped;
  STEELKIT_CONST bool kRagged = true;
  STEELKIT_CONST int kPageSize = Keys::kPageSize;

  Operands in;
  Score score_mod;
  MaskMod mask_mod;
  Destination out;
  Keys source;
  const device int* list; // WorkItems

  STEELKIT_FUNC int count() const thread { return items()[0].count * heads(); }

  // An item's heads run together, since they read the same pages.
  STEELKIT_FUNC Tile tile(int index) const thread {
    const Quotient cell = divided(index, heads());
    const device WorkItem* item = items() + 1 + cell.whole;
    return {
        kPageSize ? 0 : item->sequence,
        int(Grouped ? cell.rest : cell.rest / uint(in.sizes.group())),
        int(cell.rest) * packed(),
        item->first,
        item->count,
        item};
  }

  // Rows past the last repeat it, and must not be stored.
  STEELKIT_FUNC Row indices(Tile tile, int row) const thread {
    const uint n = tile.first + (Shape::BM == 1 ? 0 : lesser(row, tile.count - 1));
    const int query = n / uint(packed());
    const RangedBand visible = tile.item->visible;
    const int from = visible.from(query);
    return {
        tile.batch, tile.head + int(n % uint(packed())), query, from,
        greater(visible.to(query) - from, 0)};
  }

  STEELKIT_FUNC SpannedBlocks<Shape::BN> blocks(Tile tile) const thread {
    return SpannedBlocks<Shape::BN>::of(tile.item->blocks, sees_all(mask_mod));
  }

  // The tile's part of K or V. It has no rows unless the tile has blocks.
  template <typename Array>
  STEELKIT_FUNC auto keys(const thread Array& array, Tile tile) const thread {
    const RangedBand visible = tile.item->visible;
    return source.of(array, tile.item->sequence, tile.kv_head, visible.begin, visible.end);
  }

  STEELKIT_FUNC float score(float qk, Row row, int key) const thread {
    return score_mod.apply(qk, row.at(lesser(key, in.sizes.keys - 1)));
  }

  STEELKIT_FUNC bool sees(Row row, int key) const thread {
    const bool passes = mask_mod.sees(row.at(lesser(key, in.sizes.keys - 1)));
    return passes && uint(key - row.from) < uint(row.count);
  }

  STEELKIT_FUNC float softmax_scale() const thread { return score_mod.softmax_scale(); }

  STEELKIT_FUNC device Result* destination(Tile tile, Row row) const thread {
    return out.row(in.sizes, row.at(0), tile.item->split);
  }

  // A NaN for l reaches all of the row, and its log-sum-exp.
  STEELKIT_FUNC float finalize(Tile tile, Row row, Softmax softmax, bool is_writer) const thread {
    if (kPageSize && tile.item->is_broken) {
      softmax = {0, quiet_nan()};
    }
    return out.finalize(in.sizes, row.at(0), tile.item->split, softmax, softmax_scale(), is_writer);
  }

 private:
  STEELKIT_FUNC const device WorkItem* items() const thread {
    return reinterpret_cast<const device WorkItem*>(list);
  }

  STEELKIT_FUNC int packed() const thread { return Grouped ? in.sizes.group() : 1; }
  STEELKIT_FUNC int heads() const thread { return Grouped ? in.sizes.kv_heads : in.sizes.heads; }
};

} // namespace attn
} // namespace steelkit
