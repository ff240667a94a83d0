// Lines of codes or of scales in shared memory, and a thread's part in copying them there.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/pipeline.h>

namespace steelkit::hopper {

// `Pad` is in bytes.
template <typename Element_, int Lines, int Length, int Pad = 0>
struct alignas(16) PackedLines {
  using Element = Element_;
  STEELKIT_CONST int kLines = Lines;
  STEELKIT_CONST int kLength = Length;

  Element values[Lines][Length + Pad / sizeof(Element)];
};

// A thread has the same piece, of up to 16 bytes, in every kDown-th line. All that does not change
// from block to block is worked out once: with one warp to a scheduler, every instruction shows.
// Each piece brings `Prefetch` bytes to L2 for later blocks, as memory serves long runs faster.
template <typename Block, int Threads, int Prefetch>
struct LineCopier {
  using Element = typename Block::Element;

  // `source` starts at the first block's corner.
  STEELKIT_FUNC LineCopier(View<Element> source, uint index)
      : line(index / kAcross),
        col(index % kAcross * kCount),
        mine(source.from(line, col)),
        whole_pieces(kPiece >= 4 && source.has_aligned_rows(kPiece) && source.cols % kCount == 0) {}

  STEELKIT_FUNC bool is_regular() const { return whole_pieces; }

  // What the source lacks becomes zero. Copies may be left in flight. Here and in next(), `Regular`
  // promises is_regular().
  template <bool Regular = false>
  STEELKIT_FUNC void copy(Block& block) const {
    if (col >= Block::kLength || line >= Block::kLines) {
      return;
    }
    if (Regular || whole_pieces) {
      const uint to = shared_address(&block.values[line][col]);
      const int lines = mine.cols > 0 ? mine.rows : 0;
      const Element* from = mine.data;
      STEELKIT_UNROLL
      for (int down = 0; down < Block::kLines; down += kDown, from += kDown * mine.row_stride) {
        if (kIsEven || line + down < Block::kLines) {
          copy_async<greater(kPiece, 4)>(to + down * sizeof(block.values[0]), from, down < lines);
        }
      }
      return;
    }
    if constexpr (kBytes == 2 && kCount == 1) {
      if (mine.row_stride == 1 && reinterpret_cast<ulong>(mine.data + line) % 4 == 0) {
        return copy_pairs_of_lines(block);
      }
    }
    STEELKIT_ROLLED
    for (int down = 0; down < Block::kLines - (kIsEven ? 0 : line); down += kDown) {
      STEELKIT_UNROLL
      for (int i = 0; i < kCount; ++i) {
        Element& to = block.values[line + down][col + i];
        const bool exists = down < mine.rows && i < mine.cols;
        if constexpr (sizeof(Element) == 4) {
          copy_async<4>(shared_address(&to), mine.at(down, i), exists);
        } else {
          to = exists ? __ldg(mine.at(down, i)) : Element(0);
        }
      }
    }
  }

  template <bool AlongLines, bool Regular = false>
  STEELKIT_FUNC void next() {
    if constexpr (AlongLines && Regular) {
      mine.data += Block::kLength;
      mine.cols -= Block::kLength;
    } else {
      mine = AlongLines ? mine.from(0, Block::kLength) : mine.from(Block::kLines, 0);
    }
  }

 private:
  STEELKIT_CONST int kBytes = Block::kLength * sizeof(Element);
  STEELKIT_CONST int kPiece = lesser(16, kBytes & -kBytes);
  STEELKIT_CONST int kCount = kPiece / sizeof(Element);
  STEELKIT_CONST int kAcross = power_of_two_from(kBytes / kPiece);
  STEELKIT_CONST int kDown = Threads / kAcross;
  // Whether all threads that have lines have as many.
  STEELKIT_CONST bool kIsEven = Block::kLines <= kDown || Block::kLines % kDown == 0;

  int line;
  int col;
  View<Element> mine;
  bool whole_pieces;

  // A line of two bytes is too short for cp.async. But a cache's scales lie end to end, so a thread
  // can take lines 2 `line` and the next.
  STEELKIT_FUNC void copy_pairs_of_lines(Block& block) const {
    STEELKIT_UNROLL
    for (int down = 0; down < Block::kLines; down += 2 * Threads) {
      const int lines = mine.cols > 0 ? greater(0, lesser(2, mine.rows - line - down)) : 0;
      if (2 * line + down < Block::kLines) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                         shared_address(block.values[2 * line + down])),
                     "l"(mine.data + line + down), "r"(2 * lines)
                     : "memory");
      }
    }
  }

  template <int Bytes>
  static STEELKIT_FUNC void copy_async(uint to, const Element* from, bool exists) {
#define STEELKIT_COPY(cache)                                                        \
  asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %3, 0;\n"                  \
               "cp.async." cache ".shared.global.L2::%4B [%0], [%1], %2, absent; }" \
               :: "r"(to), "l"(from), "n"(Bytes), "r"(int(exists)), "n"(Prefetch) : "memory")
    if constexpr (Bytes == 16) {
      STEELKIT_COPY("cg");
    } else {
      STEELKIT_COPY("ca");
    }
#undef STEELKIT_COPY
  }
};

} // namespace steelkit::hopper
