// The producer's side of attention. Its warpgroup is two teams of two warps, and each team fills
// blocks of its own arrays: by TMA where the strides allow, and otherwise with its own hands.
//
// Bounds: lines past the matrix's last, and columns up to the next multiple of 16, become zeros.
#pragma once

#include <steelkit/attn/operands.h>
#include <steelkit/hopper/attn/panels.h>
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

struct Team {
  STEELKIT_CONST int kWarps = 2;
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

  // Fills a block's first `lines`. source(line) is a view from that line on, with no rows for zeros.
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
template <typename T, typename Block, typename Array, int Owner>
struct Feed {
  const Array& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap& draft, const Team& team) const {
    if (team.member == Owner && TensorMap::can_describe(array.first)) {
      map.publish<Block>(array.first, draft, team.lane);
    }
  }

  STEELKIT_FUNC void load(View<T> matrix, int first, uint block, Barrier full, Team& team) const {
    const int shift = TensorMap::shift_for(2 * (matrix.data - array.first.data));
    if (shift < 0 || !TensorMap::can_describe(array.first)) {
      team.copy<Block>(block, Block::kLines, [&](int line) { return matrix.from(first + line, 0); });
    } else if (team.index() == Owner * kLanes) {
      full.expect(Block::kCount * Block::kPanelBytes);
      STEELKIT_UNROLL
      for (int i = 0; i < Block::kCount; ++i) {
        map.load(block + i * Block::kPanelBytes, first, i * Block::kWidth, shift, full);
      }
    }
  }
};

// A quantized cache is decoded on its way in, a run of codes to a thread.
template <typename T, typename Block, typename Format, int Owner>
struct Feed<T, Block, QuantizedTensor<Format, 2, true>, Owner> {
  const QuantizedTensor<Format, 2, true>& array;
  TensorMap& map;

  STEELKIT_FUNC void prepare(TensorMap&, const Team&) const {}

  STEELKIT_FUNC void
  load(QuantizedView<Format> matrix, int first, uint block, Barrier, Team& team) const {
    STEELKIT_ROLLED
    for (uint start = team.index(); start < kRuns; start += kBurst * Team::kThreads) {
      Packed runs[kBurst];
      STEELKIT_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        runs[i] = read(matrix, first, start + i * Team::kThreads);
      }
      STEELKIT_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        const uint run = start + i * Team::kThreads;
        if (kRuns % (kBurst * Team::kThreads) == 0 || run < kRuns) {
          decode(runs[i], block, run / kRunsPerLine, run % kRunsPerLine * kRun);
        }
      }
    }
    team.copied = true;
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kRun = lesser(32, Format::kGroup);
  STEELKIT_CONST int kWords = kRun * kBits / 32;
  STEELKIT_CONST int kVector = lesser(4, kWords & -kWords);
  STEELKIT_CONST uint kRunsPerLine = Block::kDim / kRun;
  STEELKIT_CONST uint kRuns = Block::kLines * kRunsPerLine;
  STEELKIT_CONST int kBurst = kWords > 4 ? 2 : 4;

  struct Packed {
    Run<uint, kVector> words[kWords / kVector];
    typename Format::Scale scale;
    typename Format::Scale bias;

    STEELKIT_FUNC uint word(int i) const {
      return i < kWords ? words[i / kVector].values[i % kVector] : 0;
    }
  };

  static STEELKIT_FUNC Packed read(QuantizedView<Format> matrix, int first, uint run) {
    const int line = first + run / kRunsPerLine;
    const int word = run % kRunsPerLine * kWords;
    const int group = run % kRunsPerLine * kRun / Format::kGroup;
    Packed packed = {};
    if (line < matrix.words.rows) {
      STEELKIT_UNROLL
      for (int i = 0; i < kWords / kVector; ++i) {
        packed.words[i] = matrix.words.template gathered<kVector>(line, word + i * kVector);
      }
      packed.scale = *matrix.scales.at(line, group);
      packed.bias = *matrix.biases.at(line, group);
      // Too few threads load for their latency to hide, so the next block's bytes come to L2 now.
      const int ahead = lesser(line + Block::kLines, matrix.words.rows - 1);
      prefetch(matrix.words.at(ahead, word));
      prefetch(matrix.scales.at(ahead, group));
      prefetch(matrix.biases.at(ahead, group));
    }
    return packed;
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
        const uint codes = __funnelshift_r(packed.word(bit / 32), packed.word(bit / 32 + 1), bit);
        pairs[i] = decoder(codes & ((1 << 2 * kBits) - 1));
      }
      store_shared(Block::address(block, line, col + piece), pairs);
    }
  }
};

} // namespace steelkit::hopper
