// The producers' side of attention. There are two producers, each a few warps, and each loads the
// tiles of its own arrays: by TMA where the strides allow, and otherwise with ordinary copies.
//
// Bounds: nothing outside a matrix is read. A dense tile is zeros past the matrix's last row, and
// in its columns up to the next multiple of 16.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/hopper/attn/shared_tile.h>
#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/hopper/tma.h>
#include <steelkit/quant/tensor.h>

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
struct Found {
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

  STEELKIT_FUNC void
  load(View<T> matrix, int first, uint smem, Barrier full, Producer& producer, Found = {}) const {
    const int shift = TensorMap::shift_for(2 * (matrix.data - array.first.data));
    if (shift < 0 || !TensorMap::can_describe(array.first) || (Ragged && differs(matrix, first))) {
      producer.template copy<Tile>(
          smem, Tile::kLines, [&](int row) { return matrix.from(first + row, 0); });
    } else if (producer.index() == Owner * kLanes) {
      full.expect(Tile::kCount * Tile::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Tile::kCount; ++i) {
        map.load(smem + i * Tile::kPanelBytes, first, i * Tile::kWidth, shift, full);
      }
    }
  }

  // A lane looks up each box of the block. This comes before the wait for a free stage, after
  // which any delay would hold the consumers up.
  template <int Size>
  STEELKIT_FUNC Found find(const attn::PagedView<Array, Size>& pages, int first, int lane) const {
    const uint key = pages.key(first + lane % kBoxes * Box::kLines) / Box::kLines * Box::kLines;
    const int shift = TensorMap::shift_for(2 * (pages.page_of(key).data - array.first.data));
    const bool is_mapped = !votes(shift < 0) && TensorMap::can_describe(array.first);
    Found found = {is_mapped ? shift : -1, int(key % Size)};
    asm volatile("" : "+r"(found.shift)); // so that the work stays here
    return found;
  }

  STEELKIT_FUNC Found find(View<T>, int, int) const { return {}; }

  // Unused slots arrive as they are, and the consumer masks them.
  template <int Size>
  STEELKIT_FUNC void load(
      const attn::PagedView<Array, Size>& pages, int first, uint smem, Barrier full,
      Producer& producer, Found found) const {
    if (found.shift < 0) {
      producer.template copy<Tile>(smem, Tile::kLines, [&](int row) {
        const auto at = attn::locate<1>(pages, first, row);
        return at.matrix.from(at.row, 0);
      });
    } else if (producer.warp == Owner && producer.lane < kBoxes) {
      full.expect(Tile::kCount * Box::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Tile::kCount; ++i) {
        const uint box = smem + i * Tile::kPanelBytes + producer.lane * Box::kPanelBytes;
        map.load(box, found.row, i * Tile::kWidth, found.shift, full);
      }
    }
  }

 private:
  STEELKIT_FUNC bool differs(View<T> matrix, int first) const {
    const bool is_cut = matrix.rows < lesser(array.first.rows, first + Tile::kLines);
    return is_cut || matrix.row_stride != array.first.row_stride;
  }
};

template <typename Array>
constexpr bool kIsQuantized = false;
template <typename Format>
constexpr bool kIsQuantized<QuantizedTensor<Format, 2, true>> = true;

// A quantized cache is dequantized on its way in. Rows past the last repeat it, and the consumer
// masks them.
template <
    typename T, typename Tile, typename Format, typename Producer, int Owner, bool Ragged,
    int PageSize>
struct TileLoader<T, Tile, QuantizedTensor<Format, 2, true>, Producer, Owner, Ragged, PageSize> {
  using Array = QuantizedTensor<Format, 2, true>;

  const Array& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap (&)[2], const Producer&) const {}

  template <typename Source>
  STEELKIT_FUNC Found find(const Source&, int, int) const { return {}; }

  STEELKIT_FUNC void load(
      QuantizedView<Format> matrix, int first, uint smem, Barrier, Producer& producer,
      Found) const {
    if (matrix.words.has_aligned_rows(4 * kVector)) {
      matrix.words.col_stride = 1; // now a constant
      dequantize_tile<kVector, kUnroll>(matrix.from(first, 0), smem, producer.index());
    } else {
      dequantize_tile<1, 1>(matrix.from(first, 0), smem, producer.index());
    }
    producer.copied = true;
  }

  template <int Size>
  STEELKIT_FUNC void load(
      attn::PagedView<Array, Size> pages, int first, uint smem, Barrier, Producer& producer,
      Found) const {
    const long steps = array.words.batch_strides[0] | array.words.batch_strides[1];
    if (steps % kVector == 0 && array.words.first.has_aligned_rows(4 * kVector)) {
      pages.pool.words.first.col_stride = 1;
      dequantize_tile<kVector, kUnroll>(pages.from(first, 0), smem, producer.index());
    } else {
      dequantize_tile<1, 1>(pages.from(first, 0), smem, producer.index());
    }
    producer.copied = true;
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kRun = lesser(32, Format::kGroup);
  STEELKIT_CONST int kWords = kRun * kBits / 32;
  STEELKIT_CONST int kVector = lesser(4, kWords & -kWords);
  STEELKIT_CONST int kRunsPerRow = Tile::kDim / kRun;
  STEELKIT_CONST int kAcross = power_of_two_from(kRunsPerRow);
  STEELKIT_CONST int kDown = Producer::kThreads / kAcross;
  STEELKIT_CONST int kUnroll =
      lesser(ceil_div(Tile::kLines, kDown), kWords > 4 || Producer::kWarps > 2 ? 2 : 4);

  struct Packed {
    uint words[kWords + 1];
    typename Format::Scale scale;
    typename Format::Scale bias;
  };

  static STEELKIT_FUNC int last_row(QuantizedView<Format> rows) { return rows.words.rows - 1; }

  template <int Size>
  static STEELKIT_FUNC int last_row(const attn::PagedView<Array, Size>& pages) {
    return pages.end - pages.top - 1;
  }

  // Drops the columns before a word and a group.
  static STEELKIT_FUNC void skip(QuantizedView<Format>& rows, int word, int group) {
    rows = {rows.words.from(0, word), rows.scales.from(0, group), rows.biases.from(0, group)};
  }

  template <int Size>
  static STEELKIT_FUNC void skip(attn::PagedView<Array, Size>& pages, int word, int group) {
    pages.pool.words.first = pages.pool.words.first.from(0, word);
    pages.pool.scales.first = pages.pool.scales.first.from(0, group);
    pages.pool.biases.first = pages.pool.biases.first.from(0, group);
  }

  // A thread takes the same columns of every kDown-th row. It loads `Unroll` rows with no branch
  // between them, so that those loads are in flight together.
  template <int Vector, int Unroll, typename Source>
  static STEELKIT_FUNC void dequantize_tile(Source source, uint smem, uint index) {
    const int col = index % kAcross * kRun;
    const int last = last_row(source);
    skip(source, index % kAcross * kWords, col / Format::kGroup);
    const int height = col < Tile::kDim ? Tile::kLines : 0;
    STEELKIT_ROLLED
    for (int top = index / kAcross; top < height; top += Unroll * kDown) {
      Packed runs[Unroll] = {};
      STEELKIT_UNROLL
      for (int i = 0; i < Unroll; ++i) {
        const auto [rows, _, line] = attn::locate<1>(source, 0, lesser(top + i * kDown, last));
        const uint row = line;
        STEELKIT_UNROLL
        for (int word = 0; word < kWords; word += Vector) {
          const Run<uint, Vector> run = rows.words.template run<Vector>(row, word);
          memcpy(&runs[i].words[word], &run, sizeof(run));
        }
        runs[i].scale = *rows.scales.at(row, 0);
        runs[i].bias = *rows.biases.at(row, 0);
      }
      // Too few threads load to hide the latency, so this prefetches the next block into L2.
      // Being a loop, it also stops ptxas from sinking each load above down to its use.
      const int end = lesser(Tile::kLines + top + Unroll * kDown, last + 1);
      STEELKIT_ROLLED
      for (int row = Tile::kLines + top + col / kRun * kDown; row < end;
           row += kRunsPerRow * kDown) {
        const auto [rows, _, line] = attn::locate<1>(source, 0, row);
        prefetch(rows.words.at(line, 0));
        prefetch(rows.scales.at(line, 0));
        prefetch(rows.biases.at(line, 0));
      }
      STEELKIT_UNROLL
      for (int i = 0; i < Unroll; ++i) {
        dequantize(runs[i], smem, top + i * kDown, col);
      }
    }
  }

  static STEELKIT_FUNC void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  static STEELKIT_FUNC void dequantize(const Packed& packed, uint smem, int row, int col) {
    const PairDecoder<T, Format> decoder(packed.scale, packed.bias);
    STEELKIT_UNROLL
    for (int offset = 0; offset < kRun; offset += 8) {
      uint pairs[4];
      STEELKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int bit = (offset + 2 * i) * kBits;
        const uint codes = __funnelshift_r(packed.words[bit / 32], packed.words[bit / 32 + 1], bit);
        pairs[i] = decoder(codes & ((1 << 2 * kBits) - 1));
      }
      store_shared(Tile::address(smem, row, col + offset), pairs);
    }
  }
};

} // namespace steelkit::hopper
