// The work of a ragged batch, as kernels/attention_schedule.h lists it on the device.
//
// Layout: the list is an array of WorkItems. The first holds only the `count` of the others.
// A token is a row of the output, in the order (batch, query).
// Bounds: both tables are trusted.
#pragma once

#include <steelkit/attn/ranges.h>
#include <steelkit/attn/softmax.h>

namespace steelkit {
namespace attn {

// Rows [first, first + count) of one sequence, and one split of their keys, for every head.
struct alignas(16) WorkItem {
  int sequence;
  int first;
  int count;
  int split;
  RangedBand visible;
  BlockSpan blocks;
  int is_broken; // the sequence names a page that does not exist, and its result is NaN
};

// A token has `count` partial results for each head, from slot `first` on.
struct TokenSplits {
  int first;
  int count;
};

// In place of EvenSplits, when long sequences have more splits than short ones.
struct ListedSplits {
  const device int* tokens; // TokenSplits

  STEELKIT_FUNC int count(Sizes sizes, long row) const thread { return of(sizes, row).count; }

  STEELKIT_FUNC long first(Sizes sizes, long row) const thread {
    const TokenSplits own = of(sizes, row);
    return long(own.first) * sizes.heads + int(uint(row) % uint(sizes.heads)) * own.count;
  }

  STEELKIT_FUNC TokenSplits of(Sizes sizes, long row) const thread {
    return reinterpret_cast<const device TokenSplits*>(tokens)[uint(row) / uint(sizes.heads)];
  }
};

} // namespace attn
} // namespace steelkit
