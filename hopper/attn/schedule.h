// The tile scheduler of a persistent attention kernel, and its producer-consumer pipelines.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/platform.h>

namespace steelkit::hopper {

// What is left for tiles of a multiprocessor's 227 KB, after the barriers and the tensor maps.
STEELKIT_CONST int kTileBytes = 226 * 1024;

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

// `Count` stages of `Bytes` each, with a Ring's barriers. Every thread keeps its own position.
template <int Count, int Bytes>
struct Pipeline : Ring<Count> {
  uint first;

  STEELKIT_FUNC Pipeline(const char (&tiles)[Count][Bytes], typename Ring<Count>::Barriers& ring)
      : Ring<Count>{shared_address(&ring)}, first(shared_address(tiles)) {}

  // The address of the current stage.
  STEELKIT_FUNC uint smem() const { return first + this->stage * Bytes; }

  // Waits until the consumers have released the stage, then calls load(smem, full) and commits.
  template <typename Producer, typename Load>
  STEELKIT_FUNC void produce(Producer& producer, Load load) {
    this->wait_empty();
    load(smem(), this->full(this->stage));
    producer.commit(this->full(this->stage));
    this->advance();
  }

  STEELKIT_FUNC void wait_for_next() const {
    Ring<Count> next = *this;
    next.advance();
    next.wait_full();
  }

  // A consumer calls this after wait_full() and its last read of the stage.
  STEELKIT_FUNC void consumer_release(int lane) {
    this->release(this->stage, lane);
    this->advance();
  }
};

} // namespace steelkit::hopper
