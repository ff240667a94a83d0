// A consumer warpgroup: it multiplies 64 rows of each stage as it fills, and stores them.
//
// Two consumers that end a tile together leave the tensor cores idle for their epilogues. If those
// are costly, they take turns at the tile's last blocks, and each epilogue runs under the other's
// wgmmas:
//
//   first:    ... | last blocks | epilogue    | next tile ...
//   second:   ... |             | last blocks | epilogue  | next tile ...
#pragma once

#include <steelkit/hopper/addends.h>
#include <steelkit/hopper/stages.h>

namespace steelkit::hopper {

// `Mapped` says that TMA fills the stages, which leaves this role more registers.
template <typename T, typename Shape, typename Expected, bool Cached, bool Mapped>
struct Consumer : Stages<T, Shape, Expected, Cached> {
  using Base = Stages<T, Shape, Expected, Cached>;
  using Base::a, Base::b, Base::ring, Base::storage;

  STEELKIT_CONST int kWidth = Shape::kSides * Shape::BN;
  using MMA = WarpgroupMMA<T, kWidth>;

  // With a K loop for each orientation, there are too few registers to defer an epilogue.
  STEELKIT_CONST bool kHasOneLoop = Expected::A != Layout::Any && Expected::B != Layout::Any;

  // In blocks. The second consumer keeps a turn's stages while it waits, so the ring has more.
  STEELKIT_CONST int kTurn = lesser(3, Base::kCount - 1);

  template <typename Wiring, typename Epilogue>
  using Rest = AfterAddends<T, Shape::BN, Epilogue, Wiring::Work::kAxes>;

  template <typename Wiring, typename Epilogue>
  using Store = WarpStore<
      typename Wiring::Work::Result, Shape::BN, Mapped,
      metal::conditional_t<kHasOneLoop, Rest<Wiring, Epilogue>, void>>;

  // A turn holds up the producer, which a bias, a source or a deferred epilogue would not repay.
  template <typename Wiring, typename Epilogue>
  STEELKIT_CONST bool kTakesTurns = Mapped && Base::kConsumerWarps == 8 &&
      !kIsNone<Rest<Wiring, Epilogue>> && !Store<Wiring, Epilogue>::kDefers;

  template <typename Wiring, typename Epilogue>
  STEELKIT_FUNC void run(const Wiring& wiring, Epilogue epilogue, Worker worker) {
    if (worker.group >= wiring.count()) {
      return;
    }
    Store<Wiring, Epilogue> store(storage.staging[worker.simdgroup], worker.lane);
    const int top = worker.simdgroup * kWarpRows;
    auto next = wiring.tile(worker.group);
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = Mapped ? next : wiring.tile(i);
      MMA mma;
      Addends<T, Shape::BN, Epilogue> addends;
      const auto part = warp_part(tile, top, worker.lane, storage.staging[worker.simdgroup]);
      const bool takes_turns = kTakesTurns<Wiring, Epilogue> && i + worker.groups < wiring.count();
      // wgmma takes its operands' orientations as immediates.
      a.oriented([&](auto a_k_major) {
        b.oriented([&](auto b_k_major) {
          using SlabA = Slab<Shape::BM, decltype(a_k_major)::value>;
          using SlabB = Slab<kWidth, decltype(b_k_major)::value>;
          int reading = -1;
          for (Span k = wiring.span(tile, {}); !k.empty(); k = wiring.span(tile, k)) {
            if constexpr (Wiring::kScaled) {
              MMA scaled;
              accumulate<SlabA, SlabB>(scaled, k, false, reading, store, worker);
              mma_tail(scaled, reading, worker);
              mma.add_scaled(scaled, k.scale);
            } else {
              const bool ends_in_turns = takes_turns && k.end == tile.depth.end;
              accumulate<SlabA, SlabB>(mma, k, ends_in_turns, reading, store, worker);
            }
          }
          if (addends.kUsesStaging) {
            store.finish();
          }
          addends.fetch(epilogue, part);
          if (Mapped) {
            // Finding a tile takes divisions. Here the last block's wgmmas hide them.
            next = wiring.tile(lesser(i + worker.groups, wiring.count() - 1));
            asm volatile("" : "+r"(next.origin.row), "+r"(next.origin.col), "+l"(next.out.data));
          }
          mma_tail(mma, reading, worker);
        });
      });
      store.take(mma.sums, tile, top, addends.add_to(mma.sums, epilogue, part));
    }
    store.finish();
  }

  // One block's wgmmas stay in flight while the next block's are issued. `reading` is their stage.
  template <typename SlabA, typename SlabB, typename Out>
  STEELKIT_FUNC void
  accumulate(MMA& mma, Span span, bool ends_in_turns, int& reading, Out& store, Worker worker) {
    const uint stages = shared_address(storage.stages) / 16 & 0x3FFF;
    const uint first_a = stages + worker.simdgroup / 4 * 512;
    const uint first_b = stages + Base::offset_of(0) / 16;
    const int depth = span.end - this->template first_step<Mapped>(span);
    STEELKIT_ROLLED
    for (int left = depth; left > 0; left -= Shape::BK) {
      const uint offset = ring.stage * (Base::kStageBytes / 16);
      ring.consumer_wait();
      if (!Mapped) {
        fence_async_proxy();
      }
      mma.arrive();
      STEELKIT_UNROLL
      for (int k = 0; k < Shape::BK; k += 16) {
        mma.template add<SlabA::kKMajor, SlabB::kKMajor>(
            SlabA::descriptor(first_a + offset, k), SlabB::descriptor(first_b + offset, k));
      }
      mma.commit();
      mma.template wait<1>();
      ring.consumer_release(reading, worker.lane);
      reading = ring.stage;
      if (ends_in_turns && depth > kTurn * Shape::BK) {
        keep_turn(uint(left - 1) / Shape::BK, reading, worker);
      }
      if (ring.stage % 2 == 1) {
        store.step();
      }
      ring.advance();
    }
  }

  // The second consumer waits a turn before the end, until the first has issued its last block.
  STEELKIT_FUNC void keep_turn(int blocks_left, int& reading, Worker worker) {
    const bool is_second = worker.simdgroup >= 4;
    if (blocks_left != (is_second ? kTurn : 0)) {
      return;
    }
    if (is_second) {
      wait_for_wgmmas<0>(); // pinning the sums here would make the compiler serialise the wgmmas
      ring.consumer_release(reading, worker.lane);
      reading = -1;
    }
    asm volatile("bar.sync 2, 256;" ::: "memory");
  }

  STEELKIT_FUNC void mma_tail(MMA& mma, int& reading, Worker worker) {
    mma.template wait<0>();
    ring.consumer_release(reading, worker.lane);
    reading = -1;
  }
};

} // namespace steelkit::hopper
