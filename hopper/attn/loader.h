// The producers' side of attention. There are two producers, each a few warps, and each loads the
// tiles of its own arrays: by TMA where the strides allow, and otherwise with ordinary copies.
//
// Bounds: nothing outside a matrix is read. A tile is zeros past the matrix's last row, and in
// its columns up to the next multiple of 16.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/hopper/attn/shared_tile.h>
#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/tma.h>

namespace steelkit::hopper {

STEELKIT_FUNC void store_shared(uint address, const uint (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

STEELKIT_FUNC void copy_vector(uint to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// One thread's view of its producer.
template <int Warps>
struct ProducerWarps {
  STEELKIT_CONST int kWarps = Warps;
  STEELKIT_CONST int kThreads = kWarps * kLanes;

  int warp;
  int lane;
  bool copied = false; // whether it has written shared memory without TMA since the last commit

  STEELKIT_FUNC uint index() const { return warp * kLanes + lane; }

  // Tells the consumers that a stage is loaded. Each warp arrives, or else each of its lanes.
  STEELKIT_FUNC void commit(Barrier full, bool each_lane) {
    if (copied) {
      wait_for_copies();
      fence_async_proxy();
    }
    __syncwarp();
    if (each_lane || lane == 0) {
      full.arrive();
    }
    copied = false;
  }

  // Fills a tile's first `rows`. source(row) is a view from that row on, or is empty for zeros.
  template <typename Tile, typename Source>
  STEELKIT_FUNC void copy(uint smem, int rows, Source source) {
    constexpr uint kVectors = rounded_up(Tile::kDim, 16) / 8;
    STEELKIT_ROLLED
    for (uint i = index(); i < rows * kVectors; i += kThreads) {
      const int col = i % kVectors * 8;
      const auto vector = source(i / kVectors).from(0, col);
      const uint to = Tile::address(smem, i / kVectors, col);
      const bool exists = vector.rows > 0 && col < Tile::kDim;
      if (exists && vector.col_stride == 1 && reinterpret_cast<ulong>(vector.data) % 16 == 0) {
        copy_vector(to, vector.data);
        continue;
      }
      uint words[4] = {};
      const auto* from = reinterpret_cast<const ushort*>(vector.data);
      STEELKIT_UNROLL
      for (int j = 0; j < 8 && exists; ++j, from += vector.col_stride) {
        words[j / 2] |= uint(__ldg(from)) << j % 2 * 16;
        asm volatile("" : "+l"(from)); // one pointer, not a table of eight offsets
      }
      store_shared(to, words);
    }
    copied = true;
  }

  // The same for many rows, all aligned to 16 bytes. Two threads share a row, and find it once.
  template <typename Tile, typename Source>
  STEELKIT_FUNC void copy_aligned(uint smem, int rows, Source source) {
    static_assert(Tile::kDim % 16 == 0, "there must be no columns to fill with zeros");
    STEELKIT_ROLLED
    for (int row = index() / 2; row < rows; row += kThreads / 2) {
      const auto* from = source(row).data;
      STEELKIT_STREAMING
      for (int col = index() % 2 * 8; col < Tile::kDim; col += 16) {
        copy_vector(Tile::address(smem, row, col), from + col);
      }
    }
    copied = true;
  }
};

// Where TMA finds a lane's box of a paged block. The shift is negative if it cannot load the block.
struct BoxCoord {
  int shift;
  int row;
};

// Loads tiles of one array. The producer's warp `Owner` builds its tensor map, and issues its TMAs.
//
// TMA knows only the array's own rows. With `Ragged`, a matrix may have fewer, or other strides,
// and a tile that TMA would get wrong is copied. With a `PageSize`, the array is a pool of pages.
template <
    typename T, typename Tile, typename Array, typename Producer, int Owner, bool Ragged = false,
    int PageSize = 0>
struct TileLoader {
  // What one TMA loads: a panel's rows, or as many of them as are sure to lie in one page.
  using Box = SharedTile<attn::aligned_run(PageSize, Tile::kLines), Tile::kDim>;
  STEELKIT_CONST int kBoxes = Tile::kLines / Box::kLines;

  const Array& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap (&drafts)[2], const Producer& producer) const {
    if (producer.warp == Owner && TensorMap::can_describe(array.first)) {
      map.publish<Box>(array.first, drafts[Owner], producer.lane);
    }
  }

  STEELKIT_FUNC void load(
      View<T> matrix, int first, uint smem, Barrier full, Producer& producer, BoxCoord = {}) const {
    const int shift = TensorMap::shift_for(2 * (matrix.data - array.first.data));
    if (shift < 0 || !TensorMap::can_describe(array.first) || (Ragged && differs(matrix, first))) {
      producer.template copy<Tile>(
          smem, Tile::kLines, [&](int row) { return matrix.from(first + row, 0); });
    } else if (producer.index() == Owner * kLanes) {
      full.expect_tx(Tile::kCount * Tile::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Tile::kCount; ++i) {
        map.load(smem + i * Tile::kPanelBytes, first, i * Tile::kWidth, shift, full);
      }
    }
  }

  // A lane looks up each box of the block. This comes before the wait for a free stage, after
  // which any delay would hold the consumers up.
  template <int Size>
  STEELKIT_FUNC BoxCoord
  find(const attn::PagedView<Array, Size>& pages, int first, int lane) const {
    const uint key = pages.key(first + lane % kBoxes * Box::kLines) / Box::kLines * Box::kLines;
    const int shift = TensorMap::shift_for(2 * (pages.page_of(key).data - array.first.data));
    const bool is_mapped = !ballot(shift < 0) && TensorMap::can_describe(array.first);
    BoxCoord box_coord = {is_mapped ? shift : -1, int(key % Size)};
    asm volatile("" : "+r"(box_coord.shift)); // so that the work stays here
    return box_coord;
  }

  STEELKIT_FUNC BoxCoord find(View<T>, int, int) const { return {}; }

  // Unused slots arrive as they are, and the consumer masks them.
  template <int Size>
  STEELKIT_FUNC void load(
      const attn::PagedView<Array, Size>& pages, int first, uint smem, Barrier full,
      Producer& producer, BoxCoord box_coord) const {
    if (box_coord.shift < 0) {
      producer.template copy<Tile>(smem, Tile::kLines, [&](int row) {
        const auto at = attn::locate<1>(pages, first, row);
        return at.matrix.from(at.row, 0);
      });
    } else if (producer.warp == Owner && producer.lane < kBoxes) {
      full.expect_tx(Tile::kCount * Box::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Tile::kCount; ++i) {
        const uint box = smem + i * Tile::kPanelBytes + producer.lane * Box::kPanelBytes;
        map.load(box, box_coord.row, i * Tile::kWidth, box_coord.shift, full);
      }
    }
  }

 private:
  STEELKIT_FUNC bool differs(View<T> matrix, int first) const {
    const bool is_cut = matrix.rows < lesser(array.first.rows, first + Tile::kLines);
    return is_cut || matrix.row_stride != array.first.row_stride;
  }
};

} // namespace steelkit::hopper
