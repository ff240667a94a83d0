// The hopper layer: a persistent, warp-specialised pipeline on TMA and wgmma.
//
// One producer warpgroup fills a ring of stages; one consumer warpgroup for each 64 rows drains
// it. Both walk the wiring's tiles, so the next tile's loads overlap this tile's epilogue.
//
// The kernel branches once on the strides. If TMA can take them, the producer is a few threads and
// the consumers get its registers. If not, the whole warpgroup copies. A spill would be ruinous in
// either: the stages leave the L1 cache no room.
//
// There are no clusters. MLX updates one CUDA graph in place for all kernels, and an update keeps
// the old node's cluster size, which silently drops threadgroups of whichever kernel comes next.
#pragma once

#include <steelkit/hopper/loader.h>
#include <steelkit/hopper/store.h>

namespace steelkit::hopper {

// Without `UseTma` no map is built, which gets the first bytes moving sooner in a short kernel.
template <typename T, typename Shape, typename Expected, bool UseTma>
struct PipelinedLoop {
  STEELKIT_CONST int kConsumerWarps = Shape::WM;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + kProducerThreads;

  static_assert(Shape::WN == 1 && Shape::WM == 4 * ceil_div(Shape::BM, 64) && Shape::BM <= 128,
                "WM must be 4 warps for each 64 rows of BM, at most 8, and WN must be 1");

  STEELKIT_CONST Layout kTransposedB = Expected::B == Layout::Any ? Layout::Any
      : Expected::B == Layout::RowMajor                           ? Layout::ColumnMajor
                                                                  : Layout::RowMajor;
  using LoaderA = StageLoader<T, Shape::BM, Shape::BK, Expected::A>;
  using LoaderB = StageLoader<T, Shape::BN, Shape::BK, kTransposedB>;
  using MMA = WarpgroupMMA<T, Shape::BN>;

  // A launch gets all of a multiprocessor's shared memory; 1 KB is kept for the small members.
  STEELKIT_CONST int kSharedBytes = 227 * 1024;
  STEELKIT_CONST int kStageBytes = LoaderA::kBytes + LoaderB::kBytes;
  STEELKIT_CONST int kStages = lesser(
      16, (kSharedBytes - 1024 - kConsumerWarps * sizeof(Staging<Shape::BN>)) / kStageBytes);

  static_assert(kStages >= 2, "two stages must fit in shared memory: lower BK");

  using Ring = hopper::Ring<kStages>;

  struct Storage {
    char stages[kStages][kStageBytes];
    TensorMap drafts[2];
    alignas(16) char wiring[512];
    typename Ring::Barriers barriers;
    Staging<Shape::BN> staging[kConsumerWarps];
  };

  // With UseTma, `maps` is device scratch of 256 bytes for each threadgroup.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(const Wiring& given, Epilogue epilogue, Storage& storage, Worker worker, void* maps = nullptr) {
    const bool mapped =
        UseTma && LoaderA::can_map(given.product.a, false) && LoaderB::can_map(given.product.b, true);
    // The wiring waits in shared memory: each role reads what it needs, and keeps no more.
    static_assert(sizeof(Wiring) <= sizeof(storage.wiring), "the wiring is too large");
    Wiring& wiring = *reinterpret_cast<Wiring*>(storage.wiring);
    const Ring ring = {shared_address(&storage.barriers)};
    if (worker.index() == kLanes) {
      wiring = given;
    } else if (worker.simdgroup == 0) {
      ring.init(worker.lane, mapped ? 2 : kProducerThreads / kLanes, kConsumerWarps);
    }
    __syncthreads();

    const auto loop = [&] {
      return PipelinedLoop{
          wiring.product.a.first, wiring.product.b.first.transposed(), storage, ring, worker};
    };
    const bool produces = worker.simdgroup >= kConsumerWarps;
    if (mapped && produces) {
      set_registers<72>();
      loop().fetch_blocks(wiring, static_cast<TensorMap*>(maps) + 2 * worker.group);
    } else if (mapped) {
      set_registers<216>();
      loop().template consume<true>(wiring, epilogue);
    } else if (produces) {
      set_registers<152>();
      loop().copy_blocks(wiring);
    } else {
      set_registers<176>();
      loop().template consume<false>(wiring, epilogue);
    }
  }

  // One thread's view of the pipeline.
  const LoaderA a;
  const LoaderB b;
  Storage& storage;
  Ring ring;
  const Worker worker;

 private:
  // Three warpgroups start with 168 registers each. Two have all that a thread can use.
  template <int Count>
  static STEELKIT_FUNC void set_registers() {
    if constexpr (kConsumerWarps == 8 && Count < 168) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count) : "memory");
    } else if constexpr (kConsumerWarps == 8) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count) : "memory");
    }
  }

  STEELKIT_FUNC int producer_index() const { return worker.index() - kConsumerWarps * kLanes; }
  STEELKIT_FUNC uint stage() const { return shared_address(storage.stages[ring.stage]); }

  template <bool Compact, typename Work>
  STEELKIT_FUNC void copy_block(const Work& tile, Span k) const {
    const int index = producer_index();
    ring.wait_empty();
    a.template copy<Compact>(tile.a, tile.origin.row, k, stage(), index);
    b.template copy<Compact>(tile.b.transposed(), tile.origin.col, k, stage() + LoaderA::kBytes, index);
  }

  // Warp 0 maps and fetches A, and warp 1 B. The rest only help with a block that TMA cannot take.
  template <typename Wiring>
  STEELKIT_FUNC void fetch_blocks(const Wiring& wiring, TensorMap* maps) {
    const int warp = worker.simdgroup - kConsumerWarps;
    const bool fetches = warp < 2 && worker.lane == 0;
    if (warp == 0) {
      a.publish(wiring.product.a.first, maps[0], storage.drafts[0], worker.lane);
    } else if (warp == 1) {
      b.publish(wiring.product.b.first.transposed(), maps[1], storage.drafts[1], worker.lane);
    }

    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      const int shift_a = a.locate(wiring.product.a.first, tile.a, tile.origin.row);
      const int shift_b = b.locate(wiring.product.b.first, tile.b.transposed(), tile.origin.col);
      for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
        // TMA starts on 16 bytes, and fills with zeros only past the end of the matrix.
        const bool starts = shift_a >= 0 && shift_b >= 0 && span.begin % 8 == 0;
        const int last = !starts ? -1 : span.end == tile.a.cols ? span.end : span.end - Shape::BK;
        for (Span k = span; !k.empty(); k.begin += Shape::BK, ring.advance()) {
          const Barrier full = ring.full(ring.stage);
          if (k.begin > last) {
            producer_barrier(); // no helper is a lap ahead of the fetching threads
            copy_block<true>(tile, k);
            wait_for_copies();
            fence_async_proxy();
            producer_barrier();
            if (fetches) {
              full.arrive();
            }
          } else if (warp < 2) {
            // The whole warp waits. Lanes left free would run ahead, and starve the one that fetches.
            ring.wait_empty();
            if (fetches && warp == 0) {
              a.fetch(maps[0], shift_a, tile.origin.row, k.begin, stage(), full);
            } else if (fetches) {
              b.fetch(maps[1], shift_b, tile.origin.col, k.begin, stage() + LoaderA::kBytes, full);
            }
            __syncwarp();
          }
        }
      }
    }
  }

  template <typename Wiring>
  STEELKIT_FUNC void copy_blocks(const Wiring& wiring) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
        for (Span k = span; !k.empty(); k.begin += Shape::BK, ring.advance()) {
          copy_block<false>(tile, k);
          ring.full(ring.stage).expect_copies();
          __syncwarp();
          if (worker.lane == 0) {
            ring.full(ring.stage).arrive();
          }
        }
      }
    }
    wait_for_copies();
  }

  template <bool Mapped, typename Wiring, typename Epilogue>
  STEELKIT_FUNC void consume(const Wiring& wiring, Epilogue epilogue) {
    if (worker.group >= wiring.count()) {
      return;
    }
    WarpStore<typename Wiring::Work::Result, Shape::BN, Mapped> store(
        storage.staging[worker.simdgroup], worker.lane);
    auto next = wiring.tile(worker.group);
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = Mapped ? next : wiring.tile(i);
      MMA mma;
      // wgmma takes its operands' orientations as immediates.
      a.oriented([&](auto a_k_major) {
        b.oriented([&](auto b_k_major) {
          int reading = -1;
          for (Span k = wiring.span(tile, 0); !k.empty(); k = wiring.span(tile, k.end)) {
            const int blocks = ceil_div(k.end - k.begin, Shape::BK);
            accumulate<Mapped, decltype(a_k_major)::value, decltype(b_k_major)::value>(
                mma, blocks, reading, store);
          }
          if (Mapped) {
            // Finding a tile takes divisions. Here the last block's wgmmas hide them.
            next = wiring.tile(lesser(i + worker.groups, wiring.count() - 1));
            asm volatile("" : "+r"(next.origin.row), "+r"(next.origin.col), "+l"(next.out.data));
          }
          mma.template wait<0>();
          ring.release(reading, worker.lane);
        });
      });
      store.take(mma.sums, tile, worker.simdgroup * kWarpRows, epilogue);
    }
    store.finish();
  }

  // One block's wgmmas stay in flight while the next block's are issued. `reading` is their stage.
  template <bool Mapped, bool KMajorA, bool KMajorB, typename Store>
  STEELKIT_FUNC void accumulate(MMA& mma, int blocks, int& reading, Store& store) {
    using SlabA = Slab<Shape::BM, KMajorA>;
    using SlabB = Slab<Shape::BN, KMajorB>;
    const uint stages = shared_address(storage.stages) / 16 & 0x3FFF;
    const uint first_a = stages + worker.simdgroup / 4 * 512;
    const uint first_b = stages + LoaderA::kBytes / 16;
    STEELKIT_ROLLED
    for (int block = 0; block < blocks; ++block) {
      const uint offset = ring.stage * (kStageBytes / 16);
      ring.wait_full();
      if (!Mapped) {
        fence_async_proxy();
      }
      mma.begin();
      STEELKIT_UNROLL
      for (int k = 0; k < Shape::BK; k += 16) {
        mma.template add<KMajorA, KMajorB>(
            SlabA::descriptor(first_a + offset, k), SlabB::descriptor(first_b + offset, k));
      }
      mma.commit();
      mma.template wait<1>();
      ring.release(reading, worker.lane);
      reading = ring.stage;
      if (reading % 2 == 1) {
        store.step();
      }
      ring.advance();
    }
  }
};

} // namespace steelkit::hopper
