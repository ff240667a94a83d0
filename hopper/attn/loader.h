// The producer's side of attention. Its warps make two teams, and each team fills
// blocks of its own arrays: by TMA where the strides allow, and otherwise with its own hands.
//
// Bounds: nothing outside a matrix is read. A dense block is zeros past the matrix's last line, and
// in its columns up to the next multiple of 16.
#pragma once

#include <steelkit/attn/operands.h>
#include <steelkit/hopper/attn/panels.h>
#include <steelkit/hopper/quant/lines.h>
#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/hopper/tma.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

STEELKIT_FUNC void store_shared(uint address, const uint (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int Warps>
struct Team {
  STEELKIT_CONST int kWarps = Warps;
  STEELKIT_CONST int kThreads = kWarps * kLanes;

  int member;
  int lane;
  bool copied = false; // since the last hand-over

  STEELKIT_FUNC uint index() const { return member * kLanes + lane; }

  // Each warp arrives once on a stage's barrier.
  STEELKIT_FUNC void hand_over(Barrier full) {
    if (copied) {
      wait_for_copies();
      fence_async_proxy();
    }
    __syncwarp();
    if (lane == 0) {
      full.arrive();
    }
    copied = false;
  }

  // Fills a block's first `lines`. source(line) is a view from that line on: empty for zeros.
  template <typename Block, typename Source>
  STEELKIT_FUNC void copy(uint block, int lines, Source source) {
    constexpr uint kPieces = rounded_up(Block::kDim, 16) / 8;
    STEELKIT_ROLLED
    for (uint i = index(); i < lines * kPieces; i += kThreads) {
      const int col = i % kPieces * 8;
      const auto piece = source(i / kPieces).from(0, col);
      const uint to = Block::address(block, i / kPieces, col);
      const bool exists = piece.rows > 0 && col < Block::kDim;
      if (exists && piece.col_stride == 1 && reinterpret_cast<ulong>(piece.data) % 16 == 0) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(piece.data)
                     : "memory");
        continue;
      }
      uint words[4] = {};
      const auto* from = reinterpret_cast<const ushort*>(piece.data);
      STEELKIT_UNROLL
      for (int j = 0; j < 8 && exists; ++j, from += piece.col_stride) {
        words[j / 2] |= uint(__ldg(from)) << j % 2 * 16;
        asm volatile("" : "+l"(from)); // one pointer, not a table of eight offsets
      }
      store_shared(to, words);
    }
    copied = true;
  }
};

// One array's way into blocks. The team's warp `Owner` builds its map, and issues its TMA loads.
template <typename T, typename Block, typename Array, typename Team, int Owner>
struct Feed {
  const Array& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap (&drafts)[2], const Team& team) const {
    if (team.member == Owner && TensorMap::can_describe(array.first)) {
      map.publish<Block>(array.first, drafts[Owner], team.lane);
    }
  }

  STEELKIT_FUNC void load(View<T> matrix, int first, uint block, Barrier full, Team& team) const {
    const int shift = TensorMap::shift_for(2 * (matrix.data - array.first.data));
    if (shift < 0 || !TensorMap::can_describe(array.first)) {
      team.template copy<Block>(
          block, Block::kLines, [&](int line) { return matrix.from(first + line, 0); });
    } else if (team.index() == Owner * kLanes) {
      full.expect(Block::kCount * Block::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Block::kCount; ++i) {
        map.load(block + i * Block::kPanelBytes, first, i * Block::kWidth, shift, full);
      }
    }
  }
};

template <typename Array>
constexpr bool kIsQuantized = false;
template <typename Format>
constexpr bool kIsQuantized<QuantizedTensor<Format, 2, true>> = true;

// A quantized cache is decoded on its way in. Its last line stands in for those past it, which have
// no weight.
template <typename T, typename Block, typename Format, typename Team, int Owner>
struct Feed<T, Block, QuantizedTensor<Format, 2, true>, Team, Owner> {
  const QuantizedTensor<Format, 2, true>& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap (&)[2], const Team&) const {}

  STEELKIT_FUNC void
  load(QuantizedView<Format> matrix, int first, uint block, Barrier, Team& team) const {
    if (matrix.words.has_aligned_rows(4 * kVector)) {
      matrix.words.col_stride = 1; // now a constant
      bring<kVector, kBurst>(matrix.from(first, 0), block, team.index());
    } else {
      bring<1, 1>(matrix.from(first, 0), block, team.index());
    }
    team.copied = true;
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kRun = lesser(32, Format::kGroup);
  STEELKIT_CONST int kWords = kRun * kBits / 32;
  STEELKIT_CONST int kVector = lesser(4, kWords & -kWords);
  STEELKIT_CONST int kRunsPerLine = Block::kDim / kRun;
  STEELKIT_CONST int kAcross = power_of_two_from(kRunsPerLine);
  STEELKIT_CONST int kDown = Team::kThreads / kAcross;
  STEELKIT_CONST int kBurst =
      lesser(ceil_div(Block::kLines, kDown), kWords > 4 || Team::kWarps > 2 ? 2 : 4);

  struct Packed {
    uint words[kWords + 1];
    typename Format::Scale scale;
    typename Format::Scale bias;
  };

  // A thread has the same run of every kDown-th line. No branch parts a burst's loads.
  template <int Vector, int Burst>
  static STEELKIT_FUNC void bring(QuantizedView<Format> lines, uint block, uint index) {
    const int col = index % kAcross * kRun;
    const int last = lines.words.rows - 1;
    lines = {
        lines.words.from(0, index % kAcross * kWords), lines.scales.from(0, col / Format::kGroup),
        lines.biases.from(0, col / Format::kGroup)};
    const int height = col < Block::kDim ? Block::kLines : 0;
    STEELKIT_ROLLED
    for (int top = index / kAcross; top < height; top += Burst * kDown) {
      Packed runs[Burst] = {};
      STEELKIT_UNROLL
      for (int i = 0; i < Burst; ++i) {
        const uint line = lesser(top + i * kDown, last);
        STEELKIT_UNROLL
        for (int word = 0; word < kWords; word += Vector) {
          const Run<uint, Vector> run = lines.words.template run<Vector>(line, word);
          memcpy(&runs[i].words[word], &run, sizeof(run));
        }
        runs[i].scale = *lines.scales.at(line, 0);
        runs[i].bias = *lines.biases.at(line, 0);
      }
      // Too few threads load for their latency to hide, so the next block's bytes come to L2 now.
      // As a loop, this also keeps the assembler from sinking each load to its use.
      const int end = lesser(Block::kLines + top + Burst * kDown, last + 1);
      STEELKIT_ROLLED
      for (int line = Block::kLines + top + col / kRun * kDown; line < end;
           line += kRunsPerLine * kDown) {
        prefetch(lines.words.at(line, 0));
        prefetch(lines.scales.at(line, 0));
        prefetch(lines.biases.at(line, 0));
      }
      STEELKIT_UNROLL
      for (int i = 0; i < Burst; ++i) {
        decode(runs[i], block, top + i * kDown, col);
      }
    }
  }

  static STEELKIT_FUNC void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  static STEELKIT_FUNC void decode(const Packed& packed, uint block, int line, int col) {
    const PairDecoder<T, Format> decoder(packed.scale, packed.bias);
    STEELKIT_UNROLL
    for (int piece = 0; piece < kRun; piece += 8) {
      uint pairs[4];
      STEELKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int bit = (piece + 2 * i) * kBits;
        const uint codes = __funnelshift_r(packed.words[bit / 32], packed.words[bit / 32 + 1], bit);
        pairs[i] = decoder(codes & ((1 << 2 * kBits) - 1));
      }
      store_shared(Block::address(block, line, col + piece), pairs);
    }
  }
};

} // namespace steelkit::hopper
