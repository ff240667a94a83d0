// The hopper layer: a persistent, warp-specialised pipeline on TMA and wgmma.
//
// One producer warpgroup fills a ring of stages; one consumer warpgroup for each 64 rows drains
// it. Both walk the wiring's tiles, so the next tile's loads overlap this tile's epilogue.
#pragma once

#include <steelkit/hopper/loader.h>
#include <steelkit/hopper/store.h>

namespace steelkit::hopper {

template <typename T, typename Shape, typename Expected, bool UseTma>
struct PipelinedLoop {
  STEELKIT_CONST int kConsumerWarps = Shape::WM;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + kProducerThreads;

  static_assert(Shape::WN == 1 && Shape::WM == 4 * ceil_div(Shape::BM, 64) && Shape::BM <= 128,
                "WM must be 4 warps for each 64 rows of BM, at most 8, and WN must be 1");

  STEELKIT_CONST Layout kTransposedB = Expected::B == Layout::Any ? Layout::Any
      : Expected::B == Layout::RowMajor                           ? Layout::ColumnMajor
                                                                  : Layout::RowMajor;
  using LoaderA = StageLoader<T, Shape::BM, Shape::BK, Expected::A, UseTma>;
  using LoaderB = StageLoader<T, Shape::BN, Shape::BK, kTransposedB, UseTma>;
  using MMA = WarpgroupMMA<T, Shape::BN>;
  using Store = WarpStore<Shape::BN>;

  // A launch gets all of a multiprocessor's shared memory; 1 KB is kept for barriers and maps.
  STEELKIT_CONST int kSharedBytes = 227 * 1024;
  STEELKIT_CONST int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
  STEELKIT_CONST int kStages = lesser(
      16, (kSharedBytes - 1024 - kConsumerWarps * sizeof(typename Store::Staging)) / kStageBytes);

  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BK");

  struct Storage {
    char stages[kStages][kStageBytes];
    TensorMap drafts[2];
    typename Ring<kStages>::Barriers barriers;
    typename Store::Staging staging[kConsumerWarps];
  };

  // With UseTma, `maps` is device scratch of 256 bytes for each threadgroup.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, Storage& storage, Worker worker, void* maps = nullptr) {
    const LoaderA a(wiring.product.a.first);
    const LoaderB b(wiring.product.b.first.transposed());
    const Ring<kStages> ring = {shared_address(&storage.barriers)};
    if (worker.simdgroup == 0) {
      ring.init(worker.lane, kProducerThreads / kLanes, kConsumerWarps);
    }
    __syncthreads();

    if (worker.simdgroup >= kConsumerWarps) {
      worker.simdgroup -= kConsumerWarps;
      produce(wiring, a, b, ring, storage, worker, static_cast<TensorMap*>(maps));
    } else {
      consume(wiring, epilogue, a, b, ring, storage, worker);
    }
  }

 private:
  template <typename Wiring>
  static STEELKIT_FUNC void produce(
      const Wiring& wiring,
      const LoaderA& a,
      const LoaderB& b,
      Ring<kStages> ring,
      Storage& storage,
      Worker worker,
      TensorMap* maps) {
    if constexpr (kConsumerWarps == 8) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
    }
    // Warp 0 maps and issues A, and warp 1 B.
    TensorMap* map = maps + 2 * worker.group + worker.simdgroup;
    if (worker.simdgroup == 0) {
      a.publish(*map, storage.drafts[0], worker.lane);
    } else if (worker.simdgroup == 1) {
      b.publish(*map, storage.drafts[1], worker.lane);
    }
    const TensorMap* map_a = worker.index() == 0 ? map : nullptr;
    const TensorMap* map_b = worker.index() == kLanes ? map : nullptr;

    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
        for (Span k = span; !k.empty(); k.begin += Shape::BK, ring.advance()) {
          const uint stage = shared_address(storage.stages[ring.stage]);
          const Barrier full = ring.full(ring.stage);
          ring.wait_empty();
          a.load(tile.a, tile.origin.row, k, stage, full, map_a, worker.index());
          b.load(tile.b.transposed(), tile.origin.col, k, stage + LoaderA::kBytes, full, map_b,
                 worker.index());
          __syncwarp();
          if (worker.lane == 0) {
            full.arrive();
          }
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void consume(
      const Wiring& wiring,
      Epilogue epilogue,
      const LoaderA& a,
      const LoaderB& b,
      Ring<kStages> ring,
      Storage& storage,
      Worker worker) {
    if constexpr (kConsumerWarps == 8) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    }
    const bool needs_fence = !a.mapped || !b.mapped;
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      MMA mma;
      for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
        // wgmma takes its operands' orientations as immediates.
        const int blocks = ceil_div(span.end - span.begin, Shape::BK);
        if (a.k_major && b.k_major) {
          accumulate<true, true>(mma, blocks, needs_fence, ring, storage, worker);
        } else if (a.k_major) {
          accumulate<true, false>(mma, blocks, needs_fence, ring, storage, worker);
        } else if (b.k_major) {
          accumulate<false, true>(mma, blocks, needs_fence, ring, storage, worker);
        } else {
          accumulate<false, false>(mma, blocks, needs_fence, ring, storage, worker);
        }
      }
      Store::run(mma.sums, tile, worker.simdgroup * Store::kRows, epilogue,
                 storage.staging[worker.simdgroup], worker.lane);
    }
  }

  // One block's wgmmas stay in flight while the next block's are issued.
  template <bool KMajorA, bool KMajorB>
  static STEELKIT_FUNC void accumulate(
      MMA& mma, int blocks, bool needs_fence, Ring<kStages>& ring, Storage& storage, Worker worker) {
    using SlabA = Slab<Shape::BM, KMajorA>;
    using SlabB = Slab<Shape::BN, KMajorB>;
    const uint stages = shared_address(storage.stages) / 16 & 0x3FFF;
    const uint a = stages + worker.simdgroup / 4 * 512;
    const uint b = stages + LoaderA::kBytes / 16;
    int previous = 0;
    STEELKIT_ROLLED
    for (int block = 0; block < blocks; ++block) {
      const uint stage = ring.stage * (kStageBytes / 16);
      ring.wait_full();
      if (needs_fence) {
        fence_async_proxy();
      }
      mma.begin();
      STEELKIT_UNROLL
      for (int k = 0; k < Shape::BK; k += 16) {
        mma.template add<KMajorA, KMajorB>(
            SlabA::descriptor(a + stage, k), SlabB::descriptor(b + stage, k));
      }
      mma.commit();
      mma.template wait<1>();
      if (block > 0 && worker.lane == 0) {
        ring.empty(previous).arrive();
      }
      previous = ring.stage;
      ring.advance();
    }
    mma.template wait<0>();
    if (worker.lane == 0) {
      ring.empty(previous).arrive();
    }
  }
};

} // namespace steelkit::hopper
