// A consumer warp's way out: the epilogue on its 16 x N sums, then whole sectors to device memory.
#pragma once

#include <steelkit/hopper/wgmma.h>
#include <steelkit/hopper/pipeline.h>
#include <steelkit/core/tile.h>

namespace steelkit::hopper {

template <int N>
struct WarpStore {
  STEELKIT_CONST int kRows = 16;
  STEELKIT_CONST int kWidth = lesser(N, 64);

  // A lane's 16-bit pairs make 16-byte pieces of a row. Staging joins them into full lines.
  struct alignas(16) Staging {
    ushort values[kRows][kWidth + 8];
  };

  // The warp's rows start at row `top` of the tile.
  template <typename T, typename U, int Axes, typename Epilogue>
  static STEELKIT_FUNC void run(
      float (&sums)[N / 2],
      const Tile<T, U, Axes>& tile,
      int top,
      Epilogue epilogue,
      Staging& staging,
      int lane) {
    const int rows = tile.rows - top;
    if (rows <= 0) {
      return;
    }
    const Output<U> out = {tile.out.at(top, 0), tile.out.row_stride};

    STEELKIT_UNROLL
    for (int left = 0; left < N; left += kWidth) {
      // Positions are clamped, not tested, so that the epilogue's loads can be issued together.
      float y[kWidth / 2];
      STEELKIT_UNROLL
      for (int i = 0; i < kWidth / 2; ++i) {
        const int row = top + lesser(row_of(i, lane), rows - 1);
        const int col = lesser(left + col_of(i, lane), tile.cols - 1);
        y[i] = epilogue.apply(sums[left / 2 + i], tile.origin.moved(row, col));
      }
      const Output<U> block = {out.at(0, left), out.row_stride};
      if constexpr (sizeof(U) == 2) {
        store_staged(y, block, rows, tile.cols - left, staging, lane);
      } else {
        store_pairs(y, block, rows, tile.cols - left, lane);
      }
    }
  }

 private:
  static STEELKIT_FUNC int row_of(int i, int lane) { return lane / 4 + i / 2 % 2 * 8; }
  static STEELKIT_FUNC int col_of(int i, int lane) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  // Whether rows start on, and `cols` cuts on, multiples of `Count` elements.
  template <int Count, typename U>
  static STEELKIT_FUNC bool is_cut_in(Output<U> out, int cols) {
    return (reinterpret_cast<ulong>(out.data) / sizeof(U) | out.row_stride | cols) % Count == 0;
  }

  static STEELKIT_FUNC void
  store_pairs(float (&y)[kWidth / 2], Output<float> out, int rows, int cols, int lane) {
    const bool paired = is_cut_in<2>(out, cols);
    STEELKIT_UNROLL
    for (int i = 0; i < kWidth / 2; i += 2) {
      const int col = col_of(i, lane);
      float* to = out.at(row_of(i, lane), col);
      if (row_of(i, lane) < rows && col < cols) {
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

  template <typename U>
  static STEELKIT_FUNC uint pack(float low, float high) {
    uint pair;
    if constexpr (kIsBfloat<U>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  template <typename U>
  static STEELKIT_FUNC void store_staged(
      float (&y)[kWidth / 2], Output<U> out, int rows, int cols, Staging& staging, int lane) {
    STEELKIT_UNROLL
    for (int i = 0; i < kWidth / 2; i += 8) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(&staging.values[lane % 16][2 * i + lane / 16 * 8])),
                   "r"(pack<U>(y[i], y[i + 1])), "r"(pack<U>(y[i + 2], y[i + 3])),
                   "r"(pack<U>(y[i + 4], y[i + 5])), "r"(pack<U>(y[i + 6], y[i + 7]))
                   : "memory");
    }
    __syncwarp();
    if (is_cut_in<8>(out, cols)) {
      drain<uint4>(staging, out, rows, cols, lane);
    } else {
      drain<ushort>(staging, out, rows, cols, lane);
    }
    __syncwarp();
  }

  template <typename Word, typename U>
  static STEELKIT_FUNC void drain(Staging& staging, Output<U> out, int rows, int cols, int lane) {
    constexpr int kCount = sizeof(Word) / 2;
    constexpr int kPerRow = kWidth / kCount;
    _Pragma("unroll 4")
    for (int pass = 0; pass < kRows * kPerRow / kLanes; ++pass) {
      const uint word = pass * kLanes + lane;
      const int row = word / kPerRow;
      const int col = word % kPerRow * kCount;
      const Word value = *reinterpret_cast<const Word*>(&staging.values[row][col]);
      if (row < rows && col < cols) {
        *reinterpret_cast<Word*>(out.at(row, col)) = value;
      }
    }
  }
};

} // namespace steelkit::hopper
