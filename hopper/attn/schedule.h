// The tile scheduler of a persistent attention kernel, and its producer-consumer pipelines.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/platform.h>

namespace steelkit::hopper {

// Tiles come longest first. Each round gives one to every threadgroup, in the opposite order to the
// round before, so that all get about equal work.
struct TileScheduler {
  int round_start;
  int offset;

  STEELKIT_FUNC int index() const { return round_start + offset; }
  STEELKIT_FUNC TileScheduler next(Worker worker) const {
    return {round_start + worker.groups, worker.groups - 1 - offset};
  }
};

template <typename Wiring, typename Body>
STEELKIT_FUNC void for_own_tiles(const Wiring& wiring, Worker worker, Body body) {
  STEELKIT_ROLLED
  for (TileScheduler at = {0, worker.group}; at.index() < wiring.count(); at = at.next(worker)) {
    body(wiring.tile(at.index()));
  }
}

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
    this->wait_empty();
    load(smem(), this->full(this->stage));
    producer.commit(this->full(this->stage), OnFull == kEachLane);
    this->advance();
  }

  STEELKIT_FUNC void wait_for_next() const {
    Ring<Count> next = *this;
    next.advance();
    next.wait_full();
  }

  // A consumer calls this after wait_full() and its last read of the stage.
  STEELKIT_FUNC void consumer_release(int lane) {
    this->release(this->stage, OnEmpty == kEachLane ? 0 : lane);
    this->advance();
  }
};

} // namespace steelkit::hopper
