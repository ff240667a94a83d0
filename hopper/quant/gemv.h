// The hopper loop for a quantized weight and up to 8 rows. Memory sets its time, so there is no
// pipeline: many small warps load codes straight into registers, and feed them to mma.sync.
//
// Layout: a threadgroup owns BN lines, and its WN warps take turns along K, 128 steps at a time.
// Lane (r, q) of 8 x 4 has run q of 32 steps, of row r of A and of every eighth line from r.
// A sum does not care how K is ordered, so codes pair up in whichever way is cheapest to decode.
// A prologue's factor waits for the sums, which only bfloat16 has the range for.
#pragma once

#include <steelkit/hopper/quant/pairs.h>
#include <steelkit/core/tile.h>
#include <steelkit/gemm/prologues.h>
#include <steelkit/gemm/transforms.h>
#include <steelkit/quant/tensor.h>

namespace steelkit::hopper {

template <typename T, typename Shape, typename Format, typename Prologue = NoPrologue>
struct QuantizedGemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  static_assert(Shape::BM == 8 && Shape::WM == 1 && Shape::BN % 16 == 0 && Shape::BK % 128 == 0,
                "with quantized weights BM must be 8, WM 1, BN a multiple of 16, and BK of 128");

  STEELKIT_CONST bool kHasPrologue = HasPrologue<Prologue>::kValue;
  static_assert(!kHasPrologue || kIsBfloat<T>, "this loop takes a prologue only in bfloat16");

  // A last column has the warp's part of the row's total.
  struct Storage {
    float sums[Shape::WN][Shape::BM][kSides * Shape::BN + kHasPrologue];
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker,
      Prologue prologue = {}) {
    STEELKIT_ROLLED
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      Sums sums = {};
      Total total = {prologue, {}};
      const bool regular =
          tile.a.has_aligned_rows(16) && is_regular(tile.b[0]) && is_regular(tile.b[kSides - 1]);
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        int k = span.begin + worker.simdgroup * kTurn;
        if (regular) {
          k = add_turns<Shape::BK / kTurn, true>(sums, total, tile, k, span.end, worker.lane);
          k = add_turns<1, true>(sums, total, tile, k, span.end, worker.lane);
        }
        add_turns<1, false>(sums, total, tile, k, span.end, worker.lane);
      }
      write(sums, total, tile, epilogue, storage, worker);
    }
  }

 private:
  STEELKIT_CONST int kBits = Format::kBits;
  STEELKIT_CONST int kRun = 32; // codes, and so kBits words
  STEELKIT_CONST int kTurn = 4 * kRun;
  STEELKIT_CONST int kVector = lesser(4, kBits & -kBits); // words in a load
  STEELKIT_CONST int kGroups = ceil_div(kRun, Format::kGroup);
  STEELKIT_CONST int kLines = kSides * Shape::BN / 8; // of a lane
  // Codes 16 bits apart need only a shift to land in the halves of a register.
  STEELKIT_CONST int kApart = 16 % kBits == 0 && (Format::kAffine || kBits == 4) ? 16 / kBits : 1;

  using Scale = typename Format::Scale;
  using Sums = float[kLines / 2][4];
  using Total = RowTotals<Prologue, 1>; // of the lane's row of A

  struct Packed {
    uint words[kBits];
    Scale scales[kGroups];
    Scale biases[kGroups];
  };

  static STEELKIT_FUNC bool is_regular(QuantizedView<Format> b) {
    return b.words.has_aligned_rows(4 * kVector) && b.scales.col_stride == 1 &&
        b.biases.col_stride == 1;
  }

  // The warp's turns from step `k`, `Turns` at a time, with all their loads ahead of their use.
  // Returns where it stopped: `Whole` turns need regular strides, and leave a ragged end.
  template <int Turns, bool Whole, typename Work>
  static STEELKIT_FUNC int
  add_turns(Sums& sums, Total& total, const Work& tile, int k, int end, int lane) {
    constexpr int kStride = Shape::WN * kTurn;
    constexpr int kReach = Whole ? (Turns - 1) * kStride + kTurn : 1;
    if (k + kReach > end) {
      return k;
    }
    // Rows and lines past the edge repeat the last one, into sums that are never stored.
    const int offset = lane % 4 * kRun;
    View<T> row = tile.a.from(tile.origin.row + lesser(lane / 4, tile.rows - 1), k + offset);
    row.col_stride = Whole ? 1 : row.col_stride;
    QuantizedView<Format> lines[kLines];
    STEELKIT_UNROLL
    for (int j = 0; j < kLines; ++j) {
      const int line = tile.origin.col + lesser(j * 8 % Shape::BN + lane / 4, tile.cols - 1);
      QuantizedView<Format>& mine = lines[j] = tile.b[j * 8 / Shape::BN].from(line, k + offset);
      if (Whole) {
        mine.words.col_stride = mine.scales.col_stride = mine.biases.col_stride = 1;
      }
    }

    STEELKIT_ROLLED
    for (; k + kReach <= end; k += Turns * kStride) {
      const int valid = Whole ? kRun : end - k - offset;
      Packed packed[Turns][kLines];
      STEELKIT_UNROLL
      for (int j = 0; j < kLines; ++j) {
        // Otherwise the compiler works each address out afresh from the indices.
        asm volatile(
            "" : "+l"(lines[j].words.data), "+l"(lines[j].scales.data), "+l"(lines[j].biases.data));
        STEELKIT_UNROLL
        for (int turn = 0; turn < Turns; ++turn, lines[j] = lines[j].from(0, kStride)) {
          packed[turn][j] = load<Whole>(lines[j], valid);
        }
      }
      STEELKIT_UNROLL
      for (int turn = 0; turn < Turns; ++turn, row = row.from(0, kStride)) {
        uint x[kRun / 2];
        load<Whole>(x, row, valid);
        if constexpr (kHasPrologue) {
          apply_prologue(x, total, k + turn * kStride + offset, valid);
        }
        multiply_add(sums, packed[turn], x);
      }
    }
    return k;
  }

  // A run, of which `valid` steps exist. The rest are zeros.
  template <bool Whole>
  static STEELKIT_FUNC Packed load(QuantizedView<Format> run, int valid) {
    using Vector = metal::conditional_t<
        !Whole || kVector == 1, uint, metal::conditional_t<kVector == 2, uint2, uint4>>;
    Packed packed = {};
    STEELKIT_UNROLL
    for (int word = 0; word < kBits; word += sizeof(Vector) / 4) {
      if (word * 32 / kBits < valid) {
        const Vector loaded = __ldg(reinterpret_cast<const Vector*>(run.words.at(0, word)));
        memcpy(&packed.words[word], &loaded, sizeof(loaded));
      }
    }
    STEELKIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (group * Format::kGroup < valid) {
        packed.scales[group] = __ldg(run.scales.at(0, group));
        packed.biases[group] = Format::kAffine ? __ldg(run.biases.at(0, group)) : Scale(0);
      }
    }
    return packed;
  }

  template <bool Whole>
  static STEELKIT_FUNC void load(uint (&x)[kRun / 2], View<T> row, int valid) {
    const ushort* from = reinterpret_cast<const ushort*>(row.data);
    STEELKIT_UNROLL
    for (int i = 0; i < kRun; i += Whole ? 8 : 2) {
      if constexpr (Whole) {
        const uint4 eight = __ldg(reinterpret_cast<const uint4*>(from + i));
        memcpy(&x[i / 2], &eight, sizeof(eight));
      } else {
        x[i / 2] = i < valid ? __ldg(from) | __ldg(from + row.col_stride) << 16 : 0;
        from += 2 * row.col_stride;
        asm volatile("" : "+l"(from)); // one pointer, not a table of sixteen offsets
      }
    }
  }

  // `x` is the run from step `k`. What is not `valid` stays zero.
  static STEELKIT_FUNC void apply_prologue(uint (&x)[kRun / 2], Total& total, int k, int valid) {
    STEELKIT_UNROLL
    for (int first = 0; first < kRun; first += 8) {
      if (first < valid) {
        Run<T, 8> eight;
        memcpy(&eight, &x[first / 2], sizeof(eight));
        const Run<float, 8> applied = total.take(0, eight, k + first);
        STEELKIT_UNROLL
        for (int i = 0; i < 8; ++i) {
          eight.values[i] = T(applied.at(i));
        }
        memcpy(&x[first / 2], &eight, sizeof(eight));
      }
    }
  }

  // The step that is the low half of pair i. The high half is kApart steps on.
  static STEELKIT_FUNC constexpr int step_of(int pair) {
    return pair / kApart * 2 * kApart + pair % kApart;
  }

  static STEELKIT_FUNC uint weights(const Packed& packed, int pair) {
    const int step = step_of(pair);
    const int group = step / Format::kGroup;
    const PairDecoder<T, Format> decoder(packed.scales[group], packed.biases[group]);
    const int word = step * kBits / 32;
    const int shift = step * kBits % 32;
    if constexpr (kApart > 1) {
      return decoder.from_halves(packed.words[word] >> shift);
    } else {
      const uint high = shift + 2 * kBits > 32 ? packed.words[word + 1] : 0;
      return decoder(__funnelshift_r(packed.words[word], high, shift) & ((1 << 2 * kBits) - 1));
    }
  }

  static STEELKIT_FUNC uint activations(const uint (&x)[kRun / 2], int pair) {
    const int step = step_of(pair);
    const uint halves = step % 2 ? 0x7632 : 0x5410;
    return kApart == 1 ? x[pair] : __byte_perm(x[step / 2], x[(step + kApart) / 2], halves);
  }

  static STEELKIT_FUNC void
  multiply_add(Sums& sums, const Packed (&lines)[kLines], const uint (&x)[kRun / 2]) {
    STEELKIT_UNROLL
    for (int pair = 0; pair < kRun / 2; pair += 2) {
      STEELKIT_UNROLL
      for (int j = 0; j < kLines; j += 2) {
        float(&sum)[4] = sums[j / 2];
#define STEELKIT_MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                   \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                        \
               : "r"(weights(lines[j], pair)), "r"(weights(lines[j + 1], pair)),               \
                 "r"(weights(lines[j], pair + 1)), "r"(weights(lines[j + 1], pair + 1)),       \
                 "r"(activations(x, pair)), "r"(activations(x, pair + 1)))
        if constexpr (kIsBfloat<T>) {
          STEELKIT_MMA("bf16");
        } else {
          STEELKIT_MMA("f16");
        }
#undef STEELKIT_MMA
      }
    }
  }

  // A lane's sums[j][2 h + i] is for line 16 j + 8 h + r, and row 2 q + i.
  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void write(
      const Sums& sums, const Total& total, const Work& tile, Epilogue epilogue, Storage& storage,
      Worker worker) {
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const int row = worker.lane % 4 * 2 + i % 2;
      storage.sums[worker.simdgroup][row][i / 2 * 8 + worker.lane / 4] = sums[i / 4][i % 4];
    }
    if constexpr (kHasPrologue) {
      float part = total.parts[0];
      part += metal::simd_shuffle_xor(part, 1);
      part += metal::simd_shuffle_xor(part, 2);
      if (worker.lane % 4 == 0) {
        storage.sums[worker.simdgroup][worker.lane / 4][kSides * Shape::BN] = part;
      }
    }
    __syncthreads();
    STEELKIT_ROLLED
    for (uint i = worker.index(); i < tile.rows * Shape::BN; i += kThreads) {
      const int row = i / Shape::BN;
      const int col = i % Shape::BN;
      float totals[kSides] = {};
      STEELKIT_UNROLL
      for (int j = 0; j < Shape::WN * kSides; ++j) {
        totals[j % kSides] += storage.sums[j / kSides][row][j % kSides * Shape::BN + col];
      }
      if constexpr (kHasPrologue) {
        float of_row = 0;
        STEELKIT_UNROLL
        for (int warp = 0; warp < Shape::WN; ++warp) {
          of_row += storage.sums[warp][row][kSides * Shape::BN];
        }
        STEELKIT_UNROLL
        for (int side = 0; side < kSides; ++side) {
          totals[side] *= total.prologue.factor(of_row, tile.a.cols);
        }
      }
      if (col < tile.cols) {
        const auto at = tile.origin.moved(row, col);
        tile.out.write(row, col, transform<kSides>(epilogue, totals[0], totals[kSides - 1], at));
      }
    }
    __syncthreads();
  }
};

} // namespace steelkit::hopper
