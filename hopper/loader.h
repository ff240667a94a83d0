// StageLoader: brings one operand's Extent x BK block into a stage, by the best way that its
// strides allow: TMA, then cp.async, then element by element.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/tma.h>
#include <steelkit/core/tile.h>

namespace steelkit::hopper {

// Views are Extent-by-K here: A as it is, B transposed. `Expected` is in the same terms.
// Without `UseTma` no map is built, which gets the first bytes moving sooner in a short kernel.
template <typename T, int Extent, int BK, Layout Expected, bool UseTma>
struct StageLoader {
  STEELKIT_CONST int kSlabs = BK / kSlabDepth;
  STEELKIT_CONST int kSlabBytes = Slab<Extent, true>::kBytes;
  STEELKIT_CONST int kBytes = kSlabs * kSlabBytes;

  static_assert(BK % kSlabDepth == 0, "BK must be a multiple of 64");

  View<T> first; // the matrix that the map describes
  bool k_major;
  bool mapped;

  STEELKIT_FUNC StageLoader(View<T> first)
      : first(first),
        k_major(!first.template is_column_major<Expected>()),
        mapped(UseTma && TensorMap::can_describe(first.transposed_if(!k_major))) {}

  // Called by the one warp that will issue this operand's TMA loads.
  STEELKIT_FUNC void publish(TensorMap& map, TensorMap& draft, int lane) const {
    if (mapped && k_major) {
      map.publish<Slab<Extent, true>>(first, draft, lane);
    } else if (mapped) {
      map.publish<Slab<Extent, false>>(first.transposed(), draft, lane);
    }
  }

  // The block from (origin, k.begin) of `matrix`, zero from k.end on. Every producer thread calls
  // it, and its warp then arrives on `full`. `map` is null except in the thread that issues.
  STEELKIT_FUNC void load(
      View<T> matrix, int origin, Span k, uint stage, Barrier full, const TensorMap* map, int index)
      const {
    if (k_major) {
      load_as<Slab<Extent, true>>(matrix, origin, k, stage, full, map, index);
    } else {
      load_as<Slab<Extent, false>>(matrix, origin, k, stage, full, map, index);
    }
  }

 private:
  template <typename S>
  STEELKIT_FUNC void load_as(
      View<T> matrix, int origin, Span k, uint stage, Barrier full, const TensorMap* map, int index)
      const {
    // TMA starts on 16 bytes, and fills with zeros only past the end of the matrix.
    const int shift = TensorMap::shift_for(2 * (matrix.data - first.data));
    const bool starts_well = (S::kKMajor ? k.begin : origin) % 8 == 0;
    const bool ends_well = k.end - k.begin >= BK || k.end == matrix.cols;
    if (mapped && shift >= 0 && starts_well && ends_well) {
      if (map) {
        full.expect_bytes(kBytes);
        STEELKIT_UNROLL
        for (int i = 0; i < kSlabs * S::kPanels; ++i) {
          const int along = k.begin + i / S::kPanels * kSlabDepth;
          const int across = origin + i % S::kPanels * S::kWidth;
          map->load(stage + i * S::kPanelBytes, S::kKMajor ? across : along,
                    S::kKMajor ? along : across, shift, full);
        }
      }
      return;
    }

    matrix.cols = k.end;
    View<T> lines = matrix.from(origin, k.begin).transposed_if(!S::kKMajor);
    // Consumers fence for cp.async only when the operand has no map at all.
    if (mapped || !lines.has_aligned_rows(4)) {
      copy_slabs<S, kSlabs, 2>(lines, stage, index);
      fence_async_proxy();
      return;
    }
    lines.col_stride = 1; // now a constant
    if (!UseTma && lines.has_aligned_rows(16)) {
      copy_slabs<S, kSlabs, 16>(lines, stage, index);
    } else if (lines.has_aligned_rows(8)) {
      copy_slabs<S, kSlabs, 8>(lines, stage, index);
    } else {
      copy_slabs<S, kSlabs, 4>(lines, stage, index);
    }
    full.expect_copies();
  }
};

} // namespace steelkit::hopper
