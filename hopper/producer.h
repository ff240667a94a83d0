// The producer warpgroup: it walks the wiring's tiles and spans, and fills a stage for each block.
#pragma once

#include <steelkit/hopper/source.h>
#include <steelkit/hopper/stages.h>

namespace steelkit::hopper {

template <typename T, typename Shape, typename Expected, bool Cached = false>
struct Producer : Stages<T, Shape, Expected, Cached> {
  using Base = Stages<T, Shape, Expected, Cached>;
  using Base::a, Base::b, Base::kSides, Base::offset_of, Base::ring, Base::storage;

  // How many arrive on a stage's `full` barrier: a thread for each map, or else every warp.
  static STEELKIT_FUNC int arrivals(bool mapped) {
    return mapped ? 1 + kSides : kProducerThreads / kLanes;
  }

  // Warp 0 maps and fetches A, and the next ones B. All help with a block that TMA cannot take.
  template <typename Wiring, typename Epilogue>
  STEELKIT_FUNC void
  fetch_blocks(const Wiring& wiring, const Epilogue& epilogue, Worker worker, TensorMap* maps) {
    const auto& product = wiring.product;
    const int warp = worker.simdgroup;
    const int side = lesser(greater(warp - 1, 0), kSides - 1);
    const int place = warp == 0 ? 0 : offset_of(side);
    const bool fetches = warp <= kSides && worker.lane == 0;
    // A warp drafts its map where only it will write, and not for a while.
    auto& draft = reinterpret_cast<TensorMap&>(storage.stages[Base::kCount - 1][place]);
    TensorMap& map = maps[warp];
    if (warp == 0) {
      a.publish(product.a.first, map, draft, worker.lane);
    } else if (warp <= kSides) {
      b.publish(product.b[side].first.transposed(), map, draft, worker.lane);
    }

    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      const int of_a = a.locate(product.a.first, tile.a, tile.origin.row);
      const int of_b = b.locate(product.b[0].first, tile.b[0], tile.origin.col);
      const int of_up = b.locate(product.b[kSides - 1].first, tile.b[kSides - 1], tile.origin.col);
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        // TMA fills with zeros only past the end of the matrix.
        const int whole = span.end == tile.a.cols ? span.end : span.end - Shape::BK;
        const int last = (of_a | of_b | of_up) < 0 ? -1 : whole;
        for (int k = this->template first_step<true>(span); k < span.end; k += Shape::BK) {
          const Barrier full = ring.full(ring.stage);
          if (k < span.begin || k > last) {
            copy_exactly(tile, {k, span.end}, span.begin - k, worker.index());
            if (fetches) {
              full.arrive();
            }
          } else if (warp <= kSides) {
            // The whole warp waits. Lanes left free would run ahead, and starve the first.
            ring.producer_acquire();
            if (fetches && warp == 0) {
              a.fetch(map, of_a, tile.origin.row, k, stage(), full);
            } else if (fetches) {
              b.fetch(map, side ? of_up : of_b, tile.origin.col, k, stage() + place, full);
            }
            __syncwarp();
            if (warp == 0) {
              prefetch_source(epilogue, tile, (tile.depth.end - k - 1) / Shape::BK, worker.lane);
            }
          }
          ring.advance();
        }
      }
    }
  }

  template <typename Wiring>
  STEELKIT_FUNC void copy_blocks(const Wiring& wiring, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        for (Span k = span; !k.empty(); k.begin += Shape::BK, ring.advance()) {
          copy_block<false>(tile, k, worker.index());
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

  STEELKIT_FUNC uint stage() const { return shared_address(storage.stages[ring.stage]); }

  template <bool Compact, typename Work>
  STEELKIT_FUNC void copy_block(const Work& tile, Span k, int index) const {
    ring.producer_acquire();
    a.template copy<Compact>(tile.a, tile.origin.row, k, stage(), index);
    STEELKIT_ROLLED
    for (int side = 0; side < kSides; ++side) {
      const auto matrix = side ? tile.b[kSides - 1] : tile.b[0];
      b.template copy<Compact>(
          matrix.transposed(), tile.origin.col, k, stage() + offset_of(side), index);
    }
  }

  // A block with zeros for its first `early` steps, complete when this returns.
  template <typename Work>
  STEELKIT_FUNC void copy_exactly(const Work& tile, Span k, int early, int index) const {
    producer_barrier(); // no helper is a lap ahead of the fetching threads
    copy_block<true>(tile, k, index);
    wait_for_copies();
    if (early > 0) {
      producer_barrier();
      a.clear_front(early, stage(), index);
      for (int side = 0; side < kSides; ++side) {
        b.clear_front(early, stage() + offset_of(side), index);
      }
    }
    fence_async_proxy();
    producer_barrier();
  }
};

} // namespace steelkit::hopper
