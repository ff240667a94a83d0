// A ring of shared-memory stages between producer and consumer warps, on mbarriers.
#pragma once

#include <steelkit/hopper/msl.h>
#include <steelkit/core/platform.h>

namespace steelkit::hopper {

STEELKIT_FUNC uint shared_address(const void* pointer) {
  return uint(__cvta_generic_to_shared(pointer));
}

// Orders ordinary shared-memory accesses before those of the copy engine and the tensor cores.
STEELKIT_FUNC void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Threads start with equal shares of the registers. Two warpgroups have all that a thread can use.
template <int Threads, int Count>
STEELKIT_FUNC void set_registers() {
  constexpr int kStart = Threads > 256 ? 65536 / Threads / 8 * 8 : Count;
  if constexpr (Count < kStart) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count) : "memory");
  } else if constexpr (Count > kStart) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count) : "memory");
  }
}

struct Barrier {
  uint address;

  STEELKIT_FUNC void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  STEELKIT_FUNC void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // The phase also waits for this many bytes of TMA traffic.
  STEELKIT_FUNC void arrive_and_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                 "r"(bytes)
                 : "memory");
  }

  // The same, without arriving.
  STEELKIT_FUNC void expect_tx(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // The phase also waits for this thread's cp.async copies so far.
  STEELKIT_FUNC void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  STEELKIT_FUNC void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Each side keeps its own Ring and walks the same stages. As a rule warps arrive, not threads.
template <int Stages>
struct Ring {
  struct Barriers {
    ulong full[Stages];
    ulong empty[Stages];
  };

  uint barriers;
  int stage = 0;
  int phase = 0;

  STEELKIT_FUNC Barrier full(int index) const { return {barriers + 8 * index}; }
  STEELKIT_FUNC Barrier empty(int index) const { return {barriers + 8 * (Stages + index)}; }

  // Called by a whole warp, before the threadgroup's first barrier.
  STEELKIT_FUNC void init(int lane, int producers, int consumer_warps) const {
    static_assert(Stages <= 32, "a lane initialises each stage");
    if (lane < Stages) {
      full(lane).init(producers);
      empty(lane).init(consumer_warps);
      fence_async_proxy();
    }
  }

  // On the first lap the previous phase counts as complete, so producers pass at once.
  STEELKIT_FUNC void producer_acquire() const { empty(stage).wait(phase ^ 1); }
  STEELKIT_FUNC void consumer_wait() const { full(stage).wait(phase); }

  // Called by a whole consumer warp. A negative index stands for no stage.
  STEELKIT_FUNC void consumer_release(int index, int lane) const {
    if (lane == 0 && index >= 0) {
      empty(index).arrive();
    }
  }

  STEELKIT_FUNC void advance() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// A warp's arrivals on a barrier. One is enough, once its lanes have met. But racecheck does not
// always follow that chain, so where producers and consumers both touch a stage with ordinary loads
// or stores, each lane arrives for itself.
enum Arrivals { kEachWarp = 1, kEachLane = kLanes };

// `Count` stages of `Bytes` each, with a Ring's barriers. Every thread keeps its own position.
template <int Count, int Bytes, Arrivals OnFull = kEachWarp, Arrivals OnEmpty = kEachWarp>
struct Pipeline : Ring<Count> {
  uint first;

  STEELKIT_FUNC Pipeline(const char (&tiles)[Count][Bytes], typename Ring<Count>::Barriers& ring)
      : Ring<Count>{shared_address(&ring)}, first(shared_address(tiles)) {}

  STEELKIT_FUNC void init(int lane, int producer_warps, int consumer_warps) const {
    Ring<Count>::init(lane, producer_warps * OnFull, consumer_warps * OnEmpty);
  }

  // The address of the current stage.
  STEELKIT_FUNC uint smem() const { return first + this->stage * Bytes; }

  // Waits until the consumers have released the stage, then calls load(smem, full) and commits.
  template <typename Producer, typename Load>
  STEELKIT_FUNC void produce(Producer& producer, Load load) {
    this->producer_acquire();
    load(smem(), this->full(this->stage));
    producer.commit(this->full(this->stage), OnFull == kEachLane);
    this->advance();
  }

  STEELKIT_FUNC void wait_for_next() const {
    Ring<Count> next = *this;
    next.advance();
    next.consumer_wait();
  }

  // A consumer calls this after consumer_wait() and its last read of the stage.
  STEELKIT_FUNC void consumer_release(int lane) {
    Ring<Count>::consumer_release(this->stage, OnEmpty == kEachLane ? 0 : lane);
    this->advance();
  }
};

} // namespace steelkit::hopper
