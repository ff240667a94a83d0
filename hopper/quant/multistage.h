// A ring of cp.async stages for loops that memory bounds. There is no producer: every thread copies
// its share of a later block, and then works on the oldest one.
#pragma once

#include <steelkit/hopper/slab.h>

namespace steelkit::hopper {

template <typename Stage>
STEELKIT_CONST int kStageCount = lesser(4, kTileBytes / sizeof(Stage));

// For each of `count` blocks in order, calls copy(stage, regular), with `regular` as a constant,
// and use(block, stage) once the whole threadgroup's copies have landed. All threads call it. It
// leaves the stages free.
template <typename Stage, int Count, typename Copy, typename Use>
STEELKIT_FUNC void
run_multistage(Stage (&stages)[Count], int count, bool regular, Copy copy, Use use) {
  static_assert(Count >= 2, "two stages must fit in shared memory");
  int free = 0;
  STEELKIT_ROLLED
  for (int block = 1 - Count; block < count; ++block) {
    if (block >= 0) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Count - 2) : "memory");
      __syncthreads();
    }
    if (block + Count - 1 < count) {
      regular ? copy(stages[free], BoolConstant<true>{})
              : copy(stages[free], BoolConstant<false>{});
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    free = free + 1 == Count ? 0 : free + 1;
    if (block >= 0) {
      use(block, stages[free]);
    }
  }
  __syncthreads();
}

} // namespace steelkit::hopper
