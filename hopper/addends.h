// The addends that begin an epilogue, a low-rank update, a bias and a source, which a warp adds to
// all of its 16 x N sums at once. Their loads start under the tile's last wgmmas. Element by
// element they would start after those, and the tensor cores would wait for each in turn.
//
// Addends<T, N, Epilogue> has
//   fetch(epilogue, part)          starts the loads
//   add_to(sums, epilogue, part)   adds what it can, and returns the rest of the epilogue
//   kIsAll                         whether that rest does nothing
//   kUsesStaging                   whether the warp's staging area must be free from fetch() on
//
// Layout: sums are as in wgmma.h.
// Bounds: nothing outside the tile is read. Sums outside it get any values.
#pragma once

#include <steelkit/hopper/copy.h>
#include <steelkit/hopper/mma_sync.h>
#include <steelkit/hopper/source.h>
#include <steelkit/hopper/store.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit::hopper {

// A warp's rows of a tile. `rows` counts from its first, and may be negative.
template <int Axes>
struct WarpPart {
  Position<Axes> origin;
  int rows;
  int cols;
  int lane;
  uint staging; // its address
};

template <typename Work, int N>
STEELKIT_FUNC WarpPart<Work::kAxes>
warp_part(const Work& tile, int top, int lane, Staging<N>& staging) {
  return {tile.origin.moved(top, 0), tile.rows - top, tile.cols, lane, shared_address(&staging)};
}

template <typename Epilogue>
constexpr bool kIsNone = false;
template <>
constexpr bool kIsNone<TransformNone> = true;

// Any other epilogue is left as it is.
template <typename T, int N, typename Epilogue>
struct Addends {
  STEELKIT_CONST bool kIsAll = kIsNone<Epilogue>;
  STEELKIT_CONST bool kUsesStaging = false;

  template <typename Part>
  STEELKIT_FUNC void fetch(const Epilogue&, Part) {}

  template <typename Part>
  STEELKIT_FUNC Epilogue add_to(float*, const Epilogue& epilogue, Part) {
    return epilogue;
  }
};

// A lane loads every 32nd column's bias, and shuffles hand them out.
template <typename T, int N, typename Bias>
struct Addends<T, N, TransformAdd<PerColumn<Bias>>> {
  using Epilogue = TransformAdd<PerColumn<Bias>>;
  STEELKIT_CONST bool kIsAll = true;
  STEELKIT_CONST bool kUsesStaging = false;

  Bias biases[ceil_div(N, kLanes)];

  template <typename Part>
  STEELKIT_FUNC void fetch(const Epilogue& epilogue, Part part) {
    STEELKIT_UNROLL
    for (int left = 0; left < N; left += kLanes) {
      const int col = lesser(left + part.lane, part.cols - 1);
      biases[left / kLanes] = epilogue.c.at(part.origin.col + col);
    }
  }

  template <typename Part>
  STEELKIT_FUNC TransformNone add_to(float* sums, const Epilogue&, Part part) {
    STEELKIT_UNROLL
    for (int left = 0; left < N; left += 8) {
      STEELKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int holder = left % kLanes + part.lane % 4 * 2 + i;
        const float bias = __shfl_sync(~0u, float(biases[left / kLanes]), holder);
        sums[left / 2 + i] += bias;
        sums[left / 2 + 2 + i] += bias;
      }
    }
    return {};
  }
};

// L R by mma.sync, whose sums lie as wgmma's do, for eight steps of the rank at a time. R's eight
// rows go through the staging area, where the padding keeps them in different banks.
template <typename T, int N, int Axes, int Rank>
struct Addends<T, N, TransformLowRank<T, T, Axes, Rank>> {
  using Epilogue = TransformLowRank<T, T, Axes, Rank>;
  STEELKIT_CONST bool kIsAll = true;
  STEELKIT_CONST bool kUsesStaging = true;
  STEELKIT_CONST int kRowBytes = 2 * (N + 8);

  static_assert(8 * kRowBytes <= sizeof(Staging<N>));

  ushort lefts[2][2]; // two steps of two rows

  STEELKIT_FUNC void fetch(const Epilogue& epilogue, WarpPart<Axes> part, int first = 0) {
    asm volatile("" : "+r"(part.lane)); // or its offsets are kept through the K loop, and spill
    const auto [batch, top, left, choice] = part.origin;
    const int row = part.lane / 4, step = first + part.lane % 4 * 2;
    STEELKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int down = row + i / 2 * 8;
      const T* from = epilogue.left.matrix(batch).at(top + down, step + i % 2);
      const bool exists = down < part.rows && step + i % 2 < Rank;
      lefts[i / 2][i % 2] = exists ? __ldg(reinterpret_cast<const ushort*>(from)) : 0;
    }

    View<T> right = epilogue.right.from(first, left);
    right.data += greater(choice, 0) * epilogue.expert_stride;
    const int cols = first + row < Rank ? part.cols : 0;
    const uint to = part.staging + row * kRowBytes;
    if (right.has_aligned_rows(16)) {
      right.col_stride = 1; // now a constant
      STEELKIT_UNROLL
      for (int across = 0; across < N; across += 32) {
        if (const int col = across + part.lane % 4 * 8; col < N) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to + 2 * col),
                       "l"(right.at(row, col)), "r"(2 * greater(0, lesser(8, cols - col)))
                       : "memory");
        }
      }
    } else {
      STEELKIT_STREAMING
      for (int col = part.lane % 4; col < N; col += 4) {
        const auto* from = reinterpret_cast<const ushort*>(right.at(row, col));
        const ushort value = col < cols ? __ldg(from) : 0;
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(to + 2 * col), "h"(value));
      }
    }
  }

  STEELKIT_FUNC TransformNone add_to(float* sums, const Epilogue& epilogue, WarpPart<Axes> part) {
    STEELKIT_ROLLED
    for (int next = 8; next < Rank + 8; next += 8) {
      const uint a[] = {
          lefts[0][0] | uint(lefts[0][1]) << 16, lefts[1][0] | uint(lefts[1][1]) << 16};
      wait_for_copies();
      __syncwarp();
      const uint rows = part.staging + part.lane % 8 * kRowBytes + part.lane / 8 % 2 * 16;
      STEELKIT_UNROLL
      for (int left = 0; left < N; left += 16) {
        uint b[2];
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(b[0]), "=r"(b[1])
                     : "r"(rows + 2 * left));
        mma_sync<T>(sums + left / 2, a, b[0]);
        mma_sync<T>(sums + left / 2 + 4, a, b[1]);
      }
      __syncwarp();
      if (next < Rank) {
        fetch(epilogue, part, next);
      }
    }
    return {};
  }
};

// A source goes through the staging area too, as many columns at a time as fit. Its function is
// applied here, so that the area is free again for the results.
template <typename T, int N, typename C, int Axes, typename Function>
struct Addends<T, N, TransformWithSource<C, Axes, Function>> {
  using Epilogue = TransformWithSource<C, Axes, Function>;
  STEELKIT_CONST bool kIsAll = true;
  STEELKIT_CONST bool kUsesStaging = true;

  STEELKIT_FUNC void fetch(const Epilogue& epilogue, WarpPart<Axes> part) {
    copy(epilogue, part, 0);
  }

  STEELKIT_FUNC TransformNone add_to(float* sums, const Epilogue& epilogue, WarpPart<Axes> part) {
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      asm volatile("" : "+f"(sums[i])); // or a bias is added late, and spills until then
    }
    const Row* rows = staged(part) + part.lane / 4;
    STEELKIT_UNROLL
    for (int left = 0; left < N; left += kCols) {
      if (left > 0) {
        if (part.cols <= left) {
          break;
        }
        copy(epilogue, part, left);
      }
      wait_for_copies();
      __syncwarp();
      STEELKIT_UNROLL
      for (int i = 0; i < kCols / 2; ++i) {
        if (left + 2 * i >= N) {
          continue;
        }
        const auto* pairs = reinterpret_cast<const Run<C, 2>*>(rows[8 * half_of(i)]);
        const float c = pairs[i / 4 * 4 + part.lane % 4].at(i % 2);
        const int row = lesser(part.lane / 4 + 8 * half_of(i), part.rows - 1);
        const int col = lesser(left + col_of(i, part.lane), part.cols - 1);
        float& y = sums[left / 2 + i];
        y = epilogue.function.apply(y, c, part.origin.moved(row, col));
      }
      __syncwarp();
    }
    return {};
  }

 private:
  STEELKIT_CONST int kPiece = 16 / sizeof(C);
  STEELKIT_CONST int kCols = staged_width(N) * 2 / sizeof(C);

  using Row = C[kCols + kPiece];
  static_assert(kWarpRows * sizeof(Row) == sizeof(Staging<N>));

  static STEELKIT_FUNC Row* staged(WarpPart<Axes> part) {
    return static_cast<Row*>(__cvta_shared_to_generic(part.staging));
  }

  static STEELKIT_FUNC void copy(const Epilogue& epilogue, WarpPart<Axes> part, int left) {
    View<C> source = epilogue.from(part.origin.moved(0, left));
    // Otherwise its offsets are kept through the K loop, and spill.
    asm volatile("" : "+r"(part.lane), "+l"(source.row_stride));
    const int cols = part.cols - left;
    Row* rows = staged(part);
    if (source.has_aligned_rows(16)) {
      constexpr int kAcross = kCols / kPiece, kDown = kLanes / kAcross;
      const int top = uint(part.lane) / kAcross, col = uint(part.lane) % kAcross * kPiece;
      const int bytes = sizeof(C) * greater(0, lesser(kPiece, cols - col));
      const C* piece = source.data + top * source.row_stride + col;
      STEELKIT_UNROLL
      for (int down = 0; down < kWarpRows; down += kDown, piece += kDown * source.row_stride) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         shared_address(&rows[top + down][col])),
                     "l"(piece), "r"(top + down < part.rows ? bytes : 0)
                     : "memory");
      }
    } else {
      STEELKIT_ROLLED
      for (int col = part.lane; col < lesser(kCols, cols); col += kLanes) {
        C column[kWarpRows];
        const C* element = source.at(0, col);
        STEELKIT_UNROLL
        for (int row = 0; row < kWarpRows; ++row, element += source.row_stride) {
          column[row] = row < part.rows ? __ldg(element) : C();
        }
        STEELKIT_UNROLL
        for (int row = 0; row < kWarpRows; ++row) {
          rows[row][col] = column[row];
        }
      }
    }
  }
};

// The second's addends come forward if the first has nothing else. After a low-rank update, they
// would spill.
template <typename T, int N, typename First, typename Second>
struct Addends<T, N, TransformChain<First, Second>> {
  Addends<T, N, First> first;
  Addends<T, N, Second> second;

  STEELKIT_CONST bool kTakesSecond = decltype(first)::kIsAll && !decltype(first)::kUsesStaging;
  STEELKIT_CONST bool kIsAll = kTakesSecond && decltype(second)::kIsAll;
  STEELKIT_CONST bool kUsesStaging =
      decltype(first)::kUsesStaging || (kTakesSecond && decltype(second)::kUsesStaging);

  template <typename Part>
  STEELKIT_FUNC void fetch(const TransformChain<First, Second>& chain, Part part) {
    first.fetch(chain.first, part);
    if constexpr (kTakesSecond) {
      second.fetch(chain.second, part);
    }
  }

  template <typename Part>
  STEELKIT_FUNC auto add_to(float* sums, const TransformChain<First, Second>& chain, Part part) {
    auto rest = first.add_to(sums, chain.first, part);
    if constexpr (kTakesSecond) {
      return second.add_to(sums, chain.second, part);
    } else {
      return TransformChain<decltype(rest), Second>{rest, chain.second};
    }
  }
};

// Each side has half of the sums, and half of the staging area.
template <typename T, int N, typename Gate, typename Up, typename Activation>
struct Addends<T, N, TransformGated<Gate, Up, Activation>> {
  using Epilogue = TransformGated<Gate, Up, Activation>;

  Addends<T, N, Gate> gate;
  Addends<T, N, Up> up;

  STEELKIT_CONST bool kIsAll = false;
  STEELKIT_CONST bool kUsesStaging = decltype(gate)::kUsesStaging || decltype(up)::kUsesStaging;

  template <typename Part>
  STEELKIT_FUNC void fetch(const Epilogue& epilogue, Part part) {
    gate.fetch(epilogue.gate, part);
    part.staging += sizeof(Staging<N>) / 2;
    up.fetch(epilogue.up, part);
  }

  template <typename Part>
  STEELKIT_FUNC auto add_to(float* sums, const Epilogue& epilogue, Part part) {
    auto of_gate = gate.add_to(sums, epilogue.gate, part);
    part.staging += sizeof(Staging<N>) / 2;
    auto of_up = up.add_to(sums + N / 2, epilogue.up, part);
    return TransformGated<decltype(of_gate), decltype(of_up), Activation>{
        of_gate, of_up, epilogue.activation};
  }
};

// The type of the rest. The pointer only stands for an epilogue: nothing is evaluated.
template <typename T, int N, typename Epilogue, int Axes>
using AfterAddends = decltype(Addends<T, N, Epilogue>{}.add_to(
    nullptr, *static_cast<Epilogue*>(nullptr), WarpPart<Axes>{}));

} // namespace steelkit::hopper
