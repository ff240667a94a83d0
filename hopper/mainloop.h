// The hopper layer: a persistent, warp-specialised pipeline on TMA and wgmma.
//
// One producer warpgroup fills a ring of stages; one consumer warpgroup for each 64 rows drains
// it. Both walk the wiring's tiles, so the next tile's loads overlap this tile's epilogue.
//
// The kernel branches once on the strides. If TMA can take them, the producer is a few threads and
// the consumers get its registers. If not, the whole warpgroup copies. A spill would be ruinous in
// either: the stages leave the L1 cache no room.
//
// TMA needs a wiring's `product`. For a wiring that has none, the warpgroup always copies.
//
// There are no clusters. MLX updates one CUDA graph in place for all kernels, and an update keeps
// the old node's cluster size, which silently drops threadgroups of whichever kernel comes next.
#pragma once

#include <steelkit/hopper/consumer.h>
#include <steelkit/hopper/producer.h>
#include <steelkit/core/product.h>

namespace steelkit::hopper {

template <typename Wiring, typename = void>
constexpr bool kHasProduct = false;
template <typename Wiring>
constexpr bool kHasProduct<Wiring, decltype(void(&Wiring::product))> = !Wiring::Work::kImplicit;

// Without `UseTma` no map is built, which gets the first bytes moving sooner in a short kernel.
// `Cached` is for rows that start in mid-sector: it gives up a stage for more L1 to copy through.
template <typename T, typename Shape, typename Expected, bool UseTma, bool Cached = false>
struct PipelinedLoop {
  using Shared = Stages<T, Shape, Expected, Cached>;
  using Storage = typename Shared::Storage;
  using Fill = Producer<T, Shape, Expected, Cached>;

  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kConsumerWarps = Shared::kConsumerWarps;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + kProducerThreads;

  // With UseTma, `maps` is device scratch of 128 bytes for each operand of each threadgroup.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker,
      void* maps = nullptr) {
    if constexpr (kHasProduct<Wiring>) {
      run_roles<UseTma>(wiring, epilogue, storage, worker, maps);
    } else {
      run_roles<false>(WithEmptyProduct<Wiring>{wiring, {}}, epilogue, storage, worker, maps);
    }
  }

 private:
  // A product's strides orient the stages. These leave it to `Expected`, whose Any is then K-major.
  template <typename Wiring>
  struct WithEmptyProduct : Wiring {
    Product<T, 0, kSides> product;
  };

  template <bool TryTma, typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run_roles(const Wiring& given, Epilogue epilogue, Storage& storage, Worker worker, void* maps) {
    const bool mapped = TryTma &&
        Shared::LoaderA::template can_map<Cached>(given.product.a, false) &&
        Shared::LoaderB::template can_map<Cached>(given.product.b[0], true) &&
        Shared::LoaderB::template can_map<Cached>(given.product.b[kSides - 1], true);
    // The wiring waits in shared memory: each role reads what it needs, and keeps no more.
    static_assert(sizeof(Wiring) <= sizeof(storage.wiring), "the wiring is too large");
    Wiring& wiring = *reinterpret_cast<Wiring*>(storage.wiring);
    if (worker.index() == kLanes) {
      wiring = given;
    } else if (worker.simdgroup == 0) {
      Shared(given.product, storage).ring.init(worker.lane, Fill::arrivals(mapped), kConsumerWarps);
    }
    __syncthreads();

    const bool produces = worker.simdgroup >= kConsumerWarps;
    const Worker producer = {
        worker.group, worker.groups, worker.simdgroup - kConsumerWarps, worker.lane};
    using Mapped = Consumer<T, Shape, Expected, Cached, true>;
    using Copied = Consumer<T, Shape, Expected, Cached, false>;
    // Deferred sums take twice the registers of results.
    constexpr int kMore = Mapped::template Store<Wiring, Epilogue>::kDefers ? 8 : 0;
    if (mapped && produces) {
      set_registers<kThreads, 72 - 2 * kMore>();
      if constexpr (TryTma) {
        TensorMap* own = static_cast<TensorMap*>(maps) + (1 + kSides) * worker.group;
        Fill{{wiring.product, storage}}.fetch_blocks(wiring, epilogue, producer, own);
      }
    } else if (mapped) {
      set_registers<kThreads, 216 + kMore>();
      Mapped{{wiring.product, storage}}.run(wiring, epilogue, worker);
    } else if (produces) {
      set_registers<kThreads, 136>();
      Fill{{wiring.product, storage}}.copy_blocks(wiring, producer);
    } else {
      set_registers<kThreads, 184>();
      Copied{{wiring.product, storage}}.run(wiring, epilogue, worker);
    }
  }
};

} // namespace steelkit::hopper
