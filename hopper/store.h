// A consumer warp's way out: the epilogue on its 16 x N sums, then whole lines to device memory.
//
// Every multiprocessor ends a tile at about the same time, and memory cannot take all of those
// stores at once. So 16-bit results wait, the first 128 columns in shared memory and the rest in
// registers, and leave a step at a time while the next tile's wgmmas run. A pure epilogue
// waits with them: the registers then hold sums, and it is applied to those under the wgmmas.
#pragma once

#include <steelkit/hopper/wgmma.h>
#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/tile.h>
#include <steelkit/gemm/reductions.h>

namespace steelkit::hopper {

// Predicated by hand: the compiler would branch, and sink each word's load into its branch.
STEELKIT_FUNC void store_if(bool wanted, void* to, uint4 word) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
               "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
               "l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
}

STEELKIT_FUNC void store_if(bool wanted, void* to, ushort word) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
               "@wanted st.global.b16 [%1], %2; }" ::"r"(int(wanted)),
               "l"(to), "h"(word));
}

// Columns that are staged at a time: a power of two, so that the lanes share whole rows.
STEELKIT_FUNC constexpr int staged_width(int n) {
  return n > 64 ? 128 : n > 32 ? 64 : n;
}

// A lane's 16-bit pairs make 16-byte pieces of a row. Staging joins them into full lines.
template <int N>
struct alignas(16) Staging {
  ushort values[kWarpRows][staged_width(N) + 8];
};

// An epilogue with `kIsPure` is an inlined function of the sum alone, and has no members.
template <typename Epilogue, typename = void>
constexpr bool kIsPure = false;
template <typename Epilogue>
constexpr bool kIsPure<Epilogue, decltype(void(Epilogue::kIsPure))> = Epilogue::kIsPure;

// What is left of an epilogue that has written its own results.
struct NoStore {};

// Without `Hold` no results wait in registers: of over 128 columns, the first 128 leave at once.
// `Given` is the type of the epilogue that take() gets, or void if it must not be deferred.
template <typename U, int N, bool Hold, typename Given>
struct WarpStore {
  STEELKIT_CONST bool kDefers = Hold && N > staged_width(N) && sizeof(U) == 2 && kIsPure<Given>;

  STEELKIT_FUNC WarpStore(Staging<N>& staging, int lane) : staging(staging), lane(lane) {}

  // The warp's rows start at row `top` of the tile. A second side's sums follow the first's.
  template <int Count, typename Work, typename Epilogue>
  STEELKIT_FUNC void take(float (&sums)[Count], const Work& tile, int top, Epilogue epilogue) {
    finish();
    out = {tile.out.at(top, 0), tile.out.row_stride};
    rows = tile.rows - top;
    cols = tile.cols;
    const auto mine = tile.origin.moved(top + row_of(0), col_of(0, lane));
    const auto corner = tile.origin.moved(tile.rows - 1, tile.cols - 1);

    STEELKIT_UNROLL
    for (int left = 0; left < (kDefers ? kWidth : N); left += kChunk) {
      // This branch also keeps later chunks' operands from loading early, which would spill.
      if (left > 0 && tile.cols <= left) {
        break;
      }
      // Positions are clamped, not tested, so that the epilogue's loads can be issued together.
      float y[kChunk / 2] = {};
      STEELKIT_UNROLL
      for (int i = 0; i < kChunk / 2; ++i) {
        if (left + 2 * i >= N) {
          continue;
        }
        const int row = lesser(mine.row + (row_of(i) - row_of(0)), corner.row);
        const int col = lesser(mine.col + (left + col_of(i, 0)), corner.col);
        const float first = sums[left / 2 + i];
        const float last = sums[Count - N / 2 + left / 2 + i];
        y[i] = transform<2 * Count / N>(epilogue, first, last, mine.placed(row, col));
      }
      if constexpr (sizeof(U) == 4) {
        store_pairs(y, left);
      } else {
        const bool hold = Hold && left >= kWidth;
        uint packed[kChunk / 4];
        STEELKIT_UNROLL
        for (int i = 0; i < kChunk / 4; ++i) {
          (hold ? held[left % kWidth / 4 + i] : packed[i]) = pack<U>(y[2 * i], y[2 * i + 1]);
        }
        if (!hold) {
          if (left == kWidth) {
            send();
          }
          stage(packed, left % kWidth);
        }
      }
    }
    if constexpr (kDefers) {
      STEELKIT_UNROLL
      for (int i = kWidth / 2; i < N / 2; ++i) {
        held[i - kWidth / 2] = as_type<uint>(sums[i]);
      }
    }
    if (sizeof(U) == 4 || rows <= 0) {
      cols = 0;
    }
  }

  template <int Count, typename Work>
  STEELKIT_FUNC void take(float (&)[Count], const Work&, int, NoStore) {}

  // A reducing epilogue needs no staging: a lane has a quarter of two rows, and nothing waits.
  template <int Count, typename Work, typename Transform, typename Reduction>
  STEELKIT_FUNC void take(
      float (&sums)[Count], const Work& tile, int top, ReduceRows<Transform, Reduction> epilogue) {
    static_assert(2 * Count == N, "a gated product takes no reducing epilogue");
    static_assert(N % kChunk == 0, "BN must be 32 or a multiple of 64 for a reducing epilogue");
    // Without the clamps, the loads of any operands would all be issued at once, and spill.
    constexpr bool kReadsNothing = sizeof(Transform) < sizeof(void*);
    if (kReadsNothing && tile.cols == N) {
      reduce<Aligned<false, true, false>>(sums, tile, top, epilogue);
    } else {
      reduce<Aligned<false, false, false>>(sums, tile, top, epilogue);
    }
  }

  // Sends one staging area's worth on its way, if any is waiting, or stages a deferred chunk.
  STEELKIT_FUNC void step() {
    if constexpr (kDefers) {
      asm volatile("" : "+r"(lane)); // no registers are left to keep its offsets in
      if (deferred > 0) {
        --deferred ? stage_deferred<kChunk>() : stage_deferred<0>();
      } else if (cols > 0) {
        send();
        deferred = (cols > 0) + (cols > kChunk);
      }
    } else if constexpr (sizeof(U) == 2) {
      if (cols > 0) {
        send();
        if (Hold && N > kWidth && cols > 0) {
          stage(held, 0);
        }
      }
    }
  }

  STEELKIT_FUNC void finish() {
    STEELKIT_ROLLED
    while (cols > 0) {
      step();
    }
  }

 private:
  STEELKIT_CONST int kWidth = staged_width(N);
  STEELKIT_CONST int kChunk = lesser(kWidth, 64);

  Staging<N>& staging;
  int lane;
  Output<U> out; // with rows and cols: what is waiting
  int rows;
  int cols = 0;
  int deferred = 0; // chunks to stage before the next send()
  uint held[kDefers ? (N - kWidth) / 2 : kWidth / 4] = {};

  STEELKIT_FUNC int row_of(int i) const { return lane / 4 + 8 * half_of(i); }

  template <typename Whole, typename Work, typename Epilogue>
  STEELKIT_FUNC void
  reduce(const float (&sums)[N / 2], const Work& tile, int top, Epilogue epilogue) const {
    STEELKIT_UNROLL
    for (int left = 0; left < N; left += kChunk) {
      if (left > 0 && tile.cols <= left) {
        break;
      }
      STEELKIT_UNROLL
      for (int half = 0; half < 2; ++half) {
        RowPart<kChunk, RowLanes, Work::kAxes> row;
        STEELKIT_UNROLL
        for (int i = 0; i < row.kCount; ++i) {
          const int sum = i / 2 * 4 + 2 * half + i % 2;
          row.values[i] = sums[left / 2 + sum];
          row.offsets[i] = col_of(sum, lane);
        }
        const GridCell start = {top + row_of(2 * half), left};
        reduce_row<Whole>(epilogue, row, tile.origin, tile.rows, tile.cols, start);
      }
    }
  }

  STEELKIT_FUNC void store_pairs(float (&y)[kChunk / 2], int left) const {
    const bool paired = (reinterpret_cast<ulong>(out.data) / 4 | out.row_stride | cols) % 2 == 0;
    if (paired && rows >= kWarpRows && cols >= left + kChunk) {
      float* starts[] = {out.at(row_of(0), col_of(0, lane)), out.at(row_of(2), col_of(0, lane))};
      STEELKIT_UNROLL
      for (int i = 0; i < kChunk / 2; i += 2) {
        float* to = starts[half_of(i)] + left + col_of(i, 0);
        *reinterpret_cast<float2*>(to) = make_float2(y[i], y[i + 1]);
      }
      return;
    }
    STEELKIT_UNROLL
    for (int i = 0; i < kChunk / 2; i += 2) {
      const int col = left + col_of(i, lane);
      float* to = out.at(row_of(i), col);
      if (row_of(i) < rows && col < cols) {
        if (paired) {
          *reinterpret_cast<float2*>(to) = make_float2(y[i], y[i + 1]);
        } else {
          to[0] = y[i];
          if (col + 1 < cols) {
            to[1] = y[i + 1];
          }
        }
      }
    }
  }

  template <int Left>
  STEELKIT_FUNC void stage_deferred() {
    STEELKIT_UNROLL
    for (int left = Left; left < lesser(Left + kChunk, N - kWidth); left += 16) {
      const auto result = [&](int i) {
        asm volatile("" : "+r"(held[left / 2 + i])); // or it is hoisted out of the K loop
        return Given{}.apply(as_type<float>(held[left / 2 + i]), Position<0>{});
      };
      uint packed[4];
      STEELKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        packed[i] = pack<U>(result(2 * i), result(2 * i + 1));
      }
      stage(packed, left);
    }
  }

  // No memory clobber, so that an epilogue's loads may rise above it: send() has the barriers.
  template <int Count>
  STEELKIT_FUNC void stage(uint (&pairs)[Count], int left) {
    STEELKIT_UNROLL
    for (int i = 0; i < Count; i += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(&staging.values[lane % 16][left + 4 * i + lane / 16 * 8])),
                   "r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3]));
    }
  }

  STEELKIT_FUNC void send() {
    __syncwarp();
    const ulong starts = reinterpret_cast<ulong>(out.data) / 2 | out.row_stride;
    (starts | cols) % 8 == 0 ? drain<uint4>() : drain<ushort>();
    __syncwarp();
    out.data += kWidth;
    cols -= kWidth;
  }

  // The warp covers kDown rows, with kAcross words a lane. Four loads go ahead of their stores.
  template <typename Word>
  STEELKIT_FUNC void drain() const {
    constexpr int kCount = sizeof(Word) / 2;
    constexpr int kLanesPerRow = lesser(kLanes, kWidth / kCount);
    constexpr int kAcross = kWidth / kCount / kLanesPerRow;
    constexpr int kDown = kLanes / kLanesPerRow;
    constexpr int kBurst = lesser(4, kWarpRows / kDown * kAcross);
    const int col = uint(lane) % kLanesPerRow * kCount;
    int row = uint(lane) / kLanesPerRow;
    U* to = out.at(row, col);

    STEELKIT_ROLLED
    for (; row < kWarpRows; row += kBurst / kAcross * kDown) {
      Word words[kBurst];
      STEELKIT_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        words[i] = reinterpret_cast<const Word*>(
            &staging.values[row + i / kAcross * kDown][col])[i % kAcross * kLanes];
      }
      STEELKIT_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        const int across = i % kAcross * kLanes * kCount;
        store_if(row + i / kAcross * kDown < rows && col + across < cols, to + across, words[i]);
        to += (i + 1) % kAcross ? 0 : kDown * out.row_stride;
      }
    }
  }
};

} // namespace steelkit::hopper
