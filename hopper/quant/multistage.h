// A ring of cp.async stages for loops that memory bounds. A warp stalls while it issues copies, so
// a producer warpgroup, which follows the `Warps` consumers, does nothing else.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/pipeline.h>

namespace steelkit::hopper {

template <typename Stage, int Warps>
struct Multistage {
  STEELKIT_CONST int kThreads = Warps * kLanes + kProducerThreads;
  // With more stages in flight, the first one only lands later.
  STEELKIT_CONST int kCount = lesser(3, kTileBytes / sizeof(Stage));

  static_assert(Warps == 4 || Warps == 8, "WN must be 4 or 8");
  static_assert(kCount >= 2, "two stages must fit in shared memory");

  // Between tiles, the consumers have the stages' memory as a `Scratch`.
  template <typename Scratch>
  struct Storage {
    union {
      Stage stages[kCount];
      Scratch scratch;
      char launched[kTileBytes]; // so that the launch supplies it, whatever the tile
    };
    typename Ring<kCount>::Barriers barriers;
  };

  Ring<kCount> ring;
  Stage* stages;

  // All threads call it. each_tile(body) must call body(tile) for the threadgroup's tiles. Then the
  // producers run copy(pipeline, tile, index), and the consumers run use(pipeline, tile).
  // A lap with no data ends each tile. The consumers release it after their use of the scratch.
  template <typename Scratch, typename EachTile, typename Copy, typename Use>
  static STEELKIT_FUNC void
  run(Storage<Scratch>& storage, Worker worker, EachTile each_tile, Copy copy, Use use) {
    Multistage pipeline = {{shared_address(&storage.barriers)}, storage.stages};
    if (worker.simdgroup == 0) {
      pipeline.ring.init(worker.lane, kProducerThreads, Warps * kLanes);
    }
    __syncthreads();
    if (worker.simdgroup >= Warps) {
      set_registers<kThreads, 136>();
      each_tile([&](const auto& tile) {
        copy(pipeline, tile, worker.index() - Warps * kLanes);
        pipeline.produce(kCount, true, [](Stage&, auto) {});
      });
      wait_for_copies();
    } else {
      set_registers<kThreads, 184>();
      each_tile([&](const auto& tile) {
        use(pipeline, tile);
        pipeline.consume(kCount, [](const Stage&, int) {});
      });
    }
  }

  // Calls copy(stage, regular) for each of `count` blocks in order, with `regular` as a constant.
  template <typename Copy>
  STEELKIT_FUNC void produce(int count, bool regular, Copy copy) {
    STEELKIT_ROLLED
    for (int block = 0; block < count; ++block, ring.advance()) {
      ring.producer_acquire();
      regular ? copy(stages[ring.stage], BoolConstant<true>{})
              : copy(stages[ring.stage], BoolConstant<false>{});
      ring.full(ring.stage).expect_copies();
      ring.full(ring.stage).arrive();
    }
  }

  // Calls use(stage, block) once each block has landed.
  template <typename Use>
  STEELKIT_FUNC void consume(int count, Use use) {
    STEELKIT_ROLLED
    for (int block = 0; block < count; ++block, ring.advance()) {
      ring.consumer_wait();
      use(stages[ring.stage], block);
      ring.empty(ring.stage).arrive();
    }
  }

  // The consumers meet here before they write to the scratch, and again before they read it.
  static STEELKIT_FUNC void consumer_barrier() {
    asm volatile("bar.sync 2, %0;" ::"n"(Warps * kLanes) : "memory");
  }
};

} // namespace steelkit::hopper
