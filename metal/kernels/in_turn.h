// Several products in one launch. Their tiles are numbered in turn, and dealt to the threadgroups
// as one product's would be. Each has its own copy of the loop, so that its strides stay constants
// and no register holds another's operands.
//
// Layout: each wiring's own.
// Bounds: each wiring's own.
#pragma once

#include <steelkit/core/platform.h>

namespace steelkit {

// Runs the threadgroup's tiles of one product, and returns who it is to the next.
template <typename Loop, typename Wiring, typename Epilogue, typename Prologue>
STEELKIT_FUNC Worker run_in_turn(
    Wiring wiring, Epilogue epilogue, threadgroup typename Loop::Storage& storage, Worker worker,
    Prologue prologue) {
  if (worker.group >= 0) {
    Loop::run(wiring, epilogue, storage, worker, prologue);
  }
  // With one tile for each threadgroup, those that have had theirs go below zero.
  worker.group -= worker.groups ? wiring.count() % worker.groups : wiring.count();
  worker.group += worker.group < 0 ? worker.groups : 0;
  return worker;
}

} // namespace steelkit
