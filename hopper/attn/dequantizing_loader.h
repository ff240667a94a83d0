// The TileLoader for a quantized cache, which the producer dequantizes on its way to shared memory.
//
// Bounds: rows past the last repeat it, and the consumer masks them.
#pragma once

#include <steelkit/hopper/attn/loader.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

template <typename Array>
constexpr bool kIsQuantized = false;
template <typename Format>
constexpr bool kIsQuantized<QuantizedTensor<Format, 2, true>> = true;

template <
    typename T, typename Tile, typename Format, typename Producer, int Owner, bool Ragged,
    int PageSize>
struct TileLoader<T, Tile, QuantizedTensor<Format, 2, true>, Producer, Owner, Ragged, PageSize> {
  using Array = QuantizedTensor<Format, 2, true>;

  const Array& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap (&)[2], const Producer&) const {}

  template <typename Source>
  STEELKIT_FUNC BoxCoord find(const Source&, int, int) const { return {}; }

  STEELKIT_FUNC void load(
      QuantizedView<Format> matrix, int first, uint smem, Barrier, Producer& producer,
      BoxCoord) const {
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
      BoxCoord) const {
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
