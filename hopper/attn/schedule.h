// Who does what, and when, in a persistent attention kernel.
#pragma once

#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/platform.h>

namespace steelkit::hopper {

// Of a multiprocessor's 227 KB, what is left after barriers and drafts of maps.
STEELKIT_CONST int kBlockBytes = 226 * 1024;

// Tiles come longest first. Dealt out back and forth, they give threadgroups about equal work.
struct Turn {
  int first;
  int own;

  STEELKIT_FUNC int index() const { return first + own; }
  STEELKIT_FUNC Turn next(Worker worker) const {
    return {first + worker.groups, worker.groups - 1 - own};
  }
};

template <typename Wiring, typename Body>
STEELKIT_FUNC void for_own_tiles(const Wiring& wiring, Worker worker, Body body) {
  STEELKIT_ROLLED
  for (Turn turn = {0, worker.group}; turn.index() < wiring.count(); turn = turn.next(worker)) {
    body(wiring.tile(turn.index()));
  }
}

// Blocks of `Bytes` under a Ring. Each role keeps its own.
template <int Count, int Bytes>
struct Slots : Ring<Count> {
  uint first;

  STEELKIT_FUNC Slots(const char (&blocks)[Count][Bytes], typename Ring<Count>::Barriers& barriers)
      : Ring<Count>{shared_address(&barriers)}, first(shared_address(blocks)) {}

  STEELKIT_FUNC uint block() const { return first + this->stage * Bytes; }

  // The producer's step: load(block, full), once the consumers are done with the block.
  template <typename Team, typename Load>
  STEELKIT_FUNC void fill(Team& team, Load load) {
    this->wait_empty();
    load(block(), this->full(this->stage));
    team.hand_over(this->full(this->stage));
    this->advance();
  }

  STEELKIT_FUNC void wait_for_next() const {
    Ring<Count> next = *this;
    next.advance();
    next.wait_full();
  }

  // The consumer's, after wait_full() and its last read.
  STEELKIT_FUNC void give_back(int lane) {
    this->release(this->stage, lane);
    this->advance();
  }
};

} // namespace steelkit::hopper
