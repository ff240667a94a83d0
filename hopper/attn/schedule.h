// The tile scheduler of a persistent attention kernel.
#pragma once

#include <steelkit/hopper/msl.h>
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

} // namespace steelkit::hopper
