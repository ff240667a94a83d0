// The launch before attention over a ragged batch. Only the device knows the sequences' lengths, so
// it is here that they are cut into work items of about equal size. It is also the one place that
// checks the caller's tables: later launches trust what it writes.
//
// Each sequence's rows make row blocks, which all split their keys in the same number of parts.
// That number follows the sequence's length, and its mean over all the row blocks is `parts`:
//
//   splits = ceil(blocks * parts * (all row blocks) / (all row blocks' blocks))
//
// So R row blocks make at most (parts + 1) R items.
//
// A batch of sequences has
//   count()                            how many there are
//   end_token(i)                       where sequence i's tokens end, at most at the last token
//   at(i, token, queries, reach)       the Sequence that has those tokens
//   is_broken(sequence, lane)          whether its keys cannot be read. A simdgroup calls it
//   alignment(block_size)              what its blocks' first keys must be multiples of
//
// Layout: as in attn/work_list.h. The caller's tables are contiguous.
// Bounds: those tables may hold anything. Any number of threadgroups may run.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/attn/work_list.h>

namespace steelkit {
namespace attn {

// How far behind and ahead of its own position a query sees.
struct Reach {
  int behind;
  int ahead;
};

struct Sequence {
  int index; // its batch, or its row of the block tables
  int token; // its first
  int query; // that token's row of Q
  int queries;
  RangedBand visible;
  bool overflows; // it has more keys than its block table has room for
};

// A padded batch: each sequence has a matrix of Q, K and V to itself.
struct PaddedBatch {
  KeyRanges ranges;
  int batches;
  int queries;

  STEELKIT_FUNC int count() const thread { return batches; }
  STEELKIT_FUNC int end_token(int i) const thread { return (i + 1) * queries; }

  STEELKIT_FUNC Sequence at(int i, int token, int own_queries, Reach reach) const thread {
    const BandMask band = BandMask::of({0, 0, 0, queries, ranges.keys}, reach.behind, reach.ahead);
    return {i, token, 0, own_queries, ranges.within(band, i), false};
  }

  STEELKIT_FUNC bool is_broken(Sequence, int) const thread { return false; }
  STEELKIT_FUNC int alignment(int) const thread { return 1; }
};

// A paged batch: the sequences share the rows of one Q, and a pool of pages. Tokens before the
// first sequence and after the last make two more sequences, which have no keys.
template <int PageSize, bool HasStarts>
struct PagedBatch {
  const device int* tables;
  const device int* lengths;
  const device int* starts; // without them, each sequence has one token
  int batches;
  int most_pages;
  int tokens;
  int pages;

  STEELKIT_FUNC int count() const thread { return batches + 2 * HasStarts; }

  STEELKIT_FUNC int end_token(int i) const thread {
    return !HasStarts ? i + 1 : i > batches ? tokens : lesser(starts[i], tokens);
  }

  // Its last query stands at its last key. Keys before its first query's window are unused.
  STEELKIT_FUNC Sequence at(int i, int token, int queries, Reach reach) const thread {
    const int index = lesser(greater(i - HasStarts, 0), batches - 1);
    const int given = index == i - HasStarts ? greater(lengths[index], 0) : 0;
    const bool overflows = given > most_pages * PageSize;
    const int length = overflows ? 0 : given;
    const BandMask band = BandMask::of({0, 0, 0, token + queries, length}, reach.behind, 0);
    return {index, token, token, queries, {band, greater(token + band.low, 0), length}, overflows};
  }

  // Entries past the last repeat it, so that a lane has several loads in flight.
  STEELKIT_FUNC bool is_broken(Sequence sequence, int lane) const thread {
    constexpr int kUnroll = 8;
    const device int* table = tables + long(sequence.index) * most_pages;
    const int end = ceil_div(sequence.visible.end, PageSize);
    bool found = sequence.overflows;
    STEELKIT_ROLLED
    for (int first = sequence.visible.begin / PageSize; first < end; first += kUnroll * kLanes) {
      STEELKIT_UNROLL
      for (int i = 0; i < kUnroll; ++i) {
        found |= uint(table[lesser(first + i * kLanes + lane, end - 1)]) >= uint(pages);
      }
    }
    return ballot(found) != 0;
  }

  STEELKIT_FUNC int alignment(int block_size) const thread {
    return aligned_run(PageSize, block_size);
  }
};

struct Tiling {
  int rows; // BM
  int keys; // BN
  int packed; // the rows that a query has in a tile: one, or one for each head of its group
  int parts; // the mean number of splits
  int least_blocks; // of a split
  Reach reach;

  static STEELKIT_FUNC Tiling of(const device int* numbers) {
    return {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], {numbers[5], numbers[6]}};
  }
};

// A threadgroup is one simdgroup. It sums over all the sequences, a lane for each, and then writes
// the items of its own.
template <typename Batch>
struct Scheduler {
  STEELKIT_CONST int kThreads = kLanes;

  struct Storage {};

  Batch batch;
  Tiling tiling;

  STEELKIT_FUNC void run(device int* list, device int* token_splits, Worker worker) const thread {
    device WorkItem* items = reinterpret_cast<device WorkItem*>(list);
    const float share = tiling.parts > 1 ? splits_per_block(worker.lane) : 0;

    int own = worker.group, item = 0, slot = 0;
    STEELKIT_ROLLED
    for (int first = 0, token = 0; own < batch.count(); first += kLanes) {
      const Sequence each = in_lane(first, worker.lane, token);
      const int splits = splits_of(each, share);
      const int end_item = item + prefix_sum(row_blocks(each) * splits, worker.lane);
      const int end_slot = slot + prefix_sum(each.queries * splits, worker.lane);

      STEELKIT_ROLLED
      for (; own < lesser(first + kLanes, batch.count()); own = worker.next(own)) {
        const ushort lane = own - first;
        const Sequence sequence = batch.at(
            own, metal::simd_shuffle(each.token, lane), metal::simd_shuffle(each.queries, lane),
            tiling.reach);
        const int count = metal::simd_shuffle(splits, lane);
        const int after = metal::simd_shuffle(end_item, lane);
        write_items(sequence, count, items + 1 + after, worker.lane);
        const int slots = metal::simd_shuffle(end_slot, lane);
        if (tiling.parts > 1) {
          write_splits(sequence, count, slots, token_splits, worker.lane);
        }
        if (own == batch.count() - 1 && worker.lane == 0) {
          items[0].count = after;
        }
      }
      item = metal::simd_shuffle(end_item, kLastLane);
      slot = metal::simd_shuffle(end_slot, kLastLane);
    }
  }

 private:
  STEELKIT_CONST ushort kLastLane = kLanes - 1;

  // The value in the lane `distance` before this one, or else `missing`.
  static STEELKIT_FUNC int before(int value, int lane, int distance, int missing) {
    const int found = metal::simd_shuffle(value, ushort(greater(lane - distance, 0)));
    return lane < distance ? missing : found;
  }

  // Inclusive.
  static STEELKIT_FUNC int prefix_sum(int value, int lane) {
    STEELKIT_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      value += before(value, lane, distance, 0);
    }
    return value;
  }

  // Sequence `first + lane`. `token` is where the first one starts, and moves past the last. Ends
  // are a running maximum, so every token has one sequence, and a lane past the last has no tokens.
  STEELKIT_FUNC Sequence in_lane(int first, int lane, thread int& token) const thread {
    const int i = lesser(first + lane, batch.count() - 1);
    int end = greater(batch.end_token(i), token);
    STEELKIT_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      end = greater(end, before(end, lane, distance, 0));
    }
    const int start = before(end, lane, 1, token);
    token = metal::simd_shuffle(end, kLastLane);
    return batch.at(i, start, end - start, tiling.reach);
  }

  STEELKIT_FUNC int row_blocks(Sequence sequence) const thread {
    return ceil_div(sequence.queries * tiling.packed, tiling.rows);
  }

  // About the most that one of its row blocks visits.
  STEELKIT_FUNC int blocks(Sequence sequence) const thread {
    const RangedBand visible = sequence.visible;
    const int last = sequence.query + sequence.queries - 1;
    const int seen = greater(visible.to(last) - visible.from(sequence.query), 0);
    const int reach = tiling.rows + tiling.reach.behind + tiling.reach.ahead;
    return ceil_div(lesser(seen, reach), tiling.keys);
  }

  // A little low, so that no rounding makes more items than there is room for.
  STEELKIT_FUNC float splits_per_block(int lane) const thread {
    float rows = 0, work = 0;
    STEELKIT_ROLLED
    for (int first = 0, token = 0; first < batch.count(); first += kLanes) {
      const Sequence each = in_lane(first, lane, token);
      rows += float(row_blocks(each));
      work += float(row_blocks(each)) * float(blocks(each));
    }
    return 0.99f * float(tiling.parts) * metal::simd_sum(rows) / (1 + metal::simd_sum(work));
  }

  STEELKIT_FUNC int splits_of(Sequence sequence, float share) const thread {
    const float wanted = share * float(blocks(sequence));
    const int most = blocks(sequence) / tiling.least_blocks;
    return wanted < float(most) ? int(wanted) + 1 : greater(most, 1);
  }

  // They end at `end`. The last rows come first: under causality they have the most keys.
  STEELKIT_FUNC void
  write_items(Sequence sequence, int splits, device WorkItem* end, int lane) const thread {
    const bool is_broken = batch.is_broken(sequence, lane);
    const int rows = sequence.queries * tiling.packed;
    STEELKIT_ROLLED
    for (int i = lane; i < row_blocks(sequence) * splits; i += kLanes) {
      const int split = i % splits, top = i / splits * tiling.rows;
      const int first = sequence.query * tiling.packed + top;
      const int count = lesser(tiling.rows, rows - top);
      BlockSpan span = sequence.visible.span(
          first / tiling.packed, (first + count - 1) / tiling.packed, tiling.keys,
          batch.alignment(tiling.keys));
      const int each = span.count / splits, longer = span.count % splits;
      span.first += (split * each + lesser(split, longer)) * tiling.keys;
      span.count = is_broken ? 0 : each + (split < longer);
      end[-1 - i] =
          WorkItem{sequence.index, first, count, split, sequence.visible, span, is_broken};
    }
  }

  // Its slots end at `end`.
  static STEELKIT_FUNC void
  write_splits(Sequence sequence, int splits, int end, device int* tokens, int lane) {
    STEELKIT_ROLLED
    for (int i = lane; i < sequence.queries; i += kLanes) {
      reinterpret_cast<device TokenSplits*>(tokens)[sequence.token + i] =
          TokenSplits{end - (sequence.queries - i) * splits, splits};
    }
  }
};

} // namespace attn
} // namespace steelkit
