// StageLoader: brings one operand's Extent x BK block into a stage, by TMA or by the producer
// warpgroup's own copies. A block is from (origin, k.begin) of a matrix, and zero from k.end on.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/tma.h>
#include <steelkit/core/tile.h>

namespace steelkit::hopper {

// Views are Extent-by-K here: A as it is, B transposed. `Expected` is in the same terms.
// The slabs of a gated product's two `Sides` alternate, so that wgmma reads each pair as one.
template <typename T, int Extent, int BK, Layout Expected, int Sides = 1>
struct StageLoader {
  STEELKIT_CONST int kSlabBytes = Slab<Extent, true>::kBytes;
  STEELKIT_CONST int kPitch = Sides * kSlabBytes;
  STEELKIT_CONST int kBytes = BK / kSlabDepth * kSlabBytes; // of one side

  static_assert(Sides == 1 || Expected == Layout::RowMajor, "a gated product needs weights");
  static_assert(Expected == Layout::RowMajor || is_power_of_two(Extent) || Extent % 64 == 0,
                "BN must be a power of two or 192, unless B is a weight");

  // TMA and cp.async fetch every sector twice for a row that starts in mid-sector. The widest
  // blocks are bound by that traffic, so copies take such rows through L1 instead.
  STEELKIT_CONST int kGoodAlignment = Extent > 128 ? 32 : 16;

  bool k_major;

  // `first`, here and below, is the batch's first matrix. The map describes it.
  STEELKIT_FUNC StageLoader(View<T> first) : k_major(!first.template is_column_major<Expected>()) {}

  // With `Cached`, rows that are better copied through L1 are not mapped.
  template <bool Cached = false, typename Operand>
  static STEELKIT_FUNC bool can_map(const Operand& operand, bool transpose) {
    const View<T> first = operand.first.transposed_if(transpose);
    const View<T> lines = first.transposed_if(!StageLoader(first).k_major);
    return TensorMap::can_describe(lines) && (!Cached || lines.has_aligned_rows(kGoodAlignment)) &&
        operand.steps_forward_by(8);
  }

  // Called by the one warp that will issue this operand's TMA loads.
  STEELKIT_FUNC void publish(View<T> first, TensorMap& map, TensorMap& draft, int lane) const {
    if (k_major) {
      map.publish<Slab<Extent, true>>(first, draft, lane);
    } else {
      map.publish<Slab<Extent, false>>(first.transposed(), draft, lane);
    }
  }

  // The map's third coordinate for `matrix`; -1 if TMA cannot start its blocks at `origin`.
  STEELKIT_FUNC int locate(View<T> first, View<T> matrix, int origin) const {
    return k_major || origin % 8 == 0 ? TensorMap::shift_for(2 * (matrix.data - first.data)) : -1;
  }

  // Called by one thread, which thereby arrives on `full`.
  STEELKIT_FUNC void
  fetch(const TensorMap& map, int shift, int origin, int k, uint stage, Barrier full) const {
    full.arrive_and_expect_tx(kBytes);
    oriented([&](auto k_major) {
      using B = Block<Extent, BK, k_major, kPitch>;
      const int row = k_major ? origin : k;
      const int col = k_major ? k : origin;
      STEELKIT_UNROLL
      for (int i = 0; i < B::kPanels; ++i) {
        map.load(stage + B::offset(i), row + B::row(i), col + B::col(i), shift, full);
      }
    });
  }

  // By the best way that the strides allow. Every producer thread calls it, and may leave cp.async
  // copies in flight. `Compact` keeps to two ways and few registers.
  template <bool Compact>
  STEELKIT_FUNC void copy(View<T> matrix, int origin, Span k, uint stage, uint index) const {
    matrix.cols = k.end;
    oriented([&](auto k_major) {
      using B = Block<Extent, BK, k_major, kPitch>;
      View<T> lines = matrix.from(origin, k.begin).transposed_if(!k_major);
      if constexpr (Compact) {
        if (lines.has_aligned_rows(16)) {
          Pieces<B, 8>{index, 0, stage}.template copy_async<false, 4>(lines);
        } else {
          Pieces<B, 2>{index, 0, stage}.template copy_elements<4>(lines);
        }
      } else if (lines.has_aligned_rows(kGoodAlignment)) {
        Pieces<B, 8>{index, 0, stage}.template copy_async<false>(lines);
      } else if (kGoodAlignment > 16 && lines.has_aligned_rows(16)) {
        for_even_and_odd(lines, [&](int phase, ulong start) {
          Pieces<B, 8, kGoodAlignment / 16> pieces = {index, phase, stage};
          start % 32 ? pieces.template copy_async<true>(lines)
                     : pieces.template copy_async<false>(lines);
        });
      } else if (lines.has_aligned_rows(8)) {
        Pieces<B, 4>{index, 0, stage}.template copy_async<true>(lines);
      } else if (lines.col_stride == 1) {
        lines.col_stride = 1; // now a constant
        for_even_and_odd(lines, [&](int phase, ulong start) {
          Pieces<B, 2, 2> pieces = {index, phase, stage};
          start % 4 ? pieces.template copy_elements<32>(lines)
                    : pieces.template copy_async<true>(lines);
        });
      } else {
        Pieces<B, 2>{index, 0, stage}.template copy_elements<8>(lines);
      }
    });
  }

  // The same for an Implicit matrix: as a View if a strided block covers what is to be copied.
  template <bool Compact, typename Map>
  STEELKIT_FUNC void
  copy(Implicit<T, Map> matrix, int origin, Span k, uint stage, uint index) const {
    matrix.cols = k.end;
    matrix = matrix.from(origin, k.begin);
    const int rows = lesser(matrix.rows, Extent), depth = lesser(matrix.cols, BK);
    if (View<T> block = matrix.block(); covers(block, rows, depth)) {
      block.rows = rows;
      return copy<Compact>(block, 0, {0, depth}, stage, index);
    }
    oriented([&](auto k_major) {
      using B = Block<Extent, BK, k_major, kPitch>;
      Pieces<B, 2>{index, 0, stage}.look_up_elements(matrix.transposed_if(!k_major));
    });
  }

  // Zeroes a block's first `steps` of K, fewer than eight.
  STEELKIT_FUNC void clear_front(int steps, uint stage, uint index) const {
    oriented([&](auto k_major) {
      using S = Slab<Extent, k_major>;
      STEELKIT_ROLLED
      for (uint i = index; i < steps * Extent; i += kProducerThreads) {
        const uint at = S::swizzled(stage + S::offset(i % Extent, i / Extent));
        asm volatile("st.shared.b16 [%0], 0;" ::"r"(at) : "memory");
      }
    });
  }

  // Calls `body` with k_major as a constant.
  template <typename Body>
  STEELKIT_FUNC void oriented(Body body) const {
    if constexpr (Expected == Layout::RowMajor) {
      body(BoolConstant<true>{});
    } else {
      k_major ? body(BoolConstant<true>{}) : body(BoolConstant<false>{});
    }
  }

 private:
  // Every other row is twice as well aligned as the stride.
  template <typename Body>
  static STEELKIT_FUNC void for_even_and_odd(View<T> lines, Body body) {
    STEELKIT_ROLLED
    for (int phase = 0; phase < 2; ++phase) {
      body(phase, reinterpret_cast<ulong>(lines.at(phase, 0)));
    }
  }
};

} // namespace steelkit::hopper
