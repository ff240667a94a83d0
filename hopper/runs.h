// A lane's runs of A for mma.sync, as pairs of 16-bit floats, and what a prologue does to them.
//
// Layout: lane (r, q) of 8 x 4 has a run of every eighth row from r.
// Bounds: of a run that is not `Whole`, only `valid` steps are read. The rest are zeros.
#pragma once

#include <steelkit/hopper/mma_sync.h>
#include <steelkit/gemm/prologues.h>

namespace steelkit::hopper {

// The step that is the low half of a pair, where the high half is `Apart` steps on.
template <int Apart>
STEELKIT_FUNC constexpr int step_of(int pair) {
  return pair / Apart * 2 * Apart + pair % Apart;
}

// A lane's `m`th row. Under eight rows, they repeat.
template <int BM>
STEELKIT_FUNC int row_of(int m, int lane) {
  return BM < 8 ? lane / 4 % BM : 8 * m + lane / 4;
}

// How a run is read. A `Whole` one is contiguous, and starts on 16 bytes. The others take any
// strides: `AtOnce` has a register for each element and needs an even end, and `ByEights` has not.
enum class Reading { Whole, AtOnce, ByEights };

template <typename T>
STEELKIT_FUNC uint4 load_eight(View<T> run, int valid) {
  if (valid >= 8 && run.has_aligned_rows(16)) {
    return __ldg(reinterpret_cast<const uint4*>(run.data));
  }
  ulong low = 0, high = 0;
  STEELKIT_ROLLED
  for (int i = lesser(valid, 8) - 1; i >= 0; --i) {
    high = high << 16 | low >> 48;
    low = low << 16 | as_type<ushort>(*run.at(0, i));
  }
  return {uint(low), uint(low >> 32), uint(high), uint(high >> 32)};
}

template <Reading How, typename T, int Count>
STEELKIT_FUNC void load_pairs(uint (&x)[Count], View<T> run, int valid) {
  const ushort* from = reinterpret_cast<const ushort*>(run.data);
  STEELKIT_UNROLL
  for (int i = 0; i < 2 * Count; i += How == Reading::AtOnce ? 2 : 8) {
    if constexpr (How == Reading::AtOnce) {
      x[i / 2] = i < valid ? __ldg(from) | __ldg(from + run.col_stride) << 16 : 0;
      from += 2 * run.col_stride;
      asm volatile("" : "+l"(from)); // one pointer, not a table of sixteen offsets
    } else {
      const uint4 eight = How == Reading::Whole ? __ldg(reinterpret_cast<const uint4*>(from + i))
                                                : load_eight(run.from(0, i), valid - i);
      memcpy(&x[i / 2], &eight, sizeof(eight));
    }
  }
}

// Any prologue. A' is rounded to 16 bits, so a first pass finds the factors that keep it in range.
template <typename T, int BM, typename Prologue>
struct RowRuns {
  STEELKIT_CONST int kRows = ceil_div(BM, 8); // of a lane
  STEELKIT_CONST bool kScalesSums = false;

  MeasuredRows<Prologue> measured;

  // The whole threadgroup must call it.
  template <int Threads, typename Work, typename Storage>
  static STEELKIT_FUNC RowRuns
  of(Prologue prologue, const Work& tile, Storage& storage, Worker worker) {
    return {steelkit::measured<Threads>(prologue, tile, storage, worker)};
  }

  STEELKIT_FUNC bool is_regular(View<T> a) const { return a.has_aligned_rows(16); }

  // `x` has the runs from step `k`.
  template <bool Whole, int Count>
  STEELKIT_FUNC void apply(uint (&x)[kRows][Count], int k, int, int lane) const {
    if constexpr (HasPrologue<Prologue>::kValue) {
      STEELKIT_UNROLL
      for (int i = 0; i < kRows * Count; i += 4) {
        const int row = row_of<BM>(i / Count, lane), first = k + i % Count * 2;
        Run<T, 8> eight;
        memcpy(&eight, &x[i / Count][i % Count], sizeof(eight));
        if constexpr (Whole) {
          eight = measured.values(eight, row, first);
        } else {
          STEELKIT_UNROLL
          for (int j = 0; j < 8; ++j) {
            eight.values[j] = measured.value(eight.values[j], row, first + j);
          }
        }
        memcpy(&x[i / Count][i % Count], &eight, sizeof(eight));
      }
    }
  }
};

// Bfloat16 has float32's range, so a norm's factors can wait for the sums. That leaves a multiply
// for each pair, and an MMA of the rows by themselves, whose diagonal has their sums of squares.
template <int BM, bool Weighted>
struct RowRuns<bfloat, BM, RmsNorm<bfloat, Weighted>> {
  STEELKIT_CONST int kRows = ceil_div(BM, 8); // of a lane
  STEELKIT_CONST bool kScalesSums = true;

  RmsNorm<bfloat, Weighted> prologue;
  float squares[kRows][4];

  template <int Threads, typename Work, typename Storage>
  static STEELKIT_FUNC RowRuns of(RmsNorm<bfloat, Weighted> norm, const Work&, Storage&, Worker) {
    return {norm, {}};
  }

  STEELKIT_FUNC bool is_regular(View<bfloat> a) const {
    return a.has_aligned_rows(16) && (!Weighted || weight_from(0).has_aligned_rows(16));
  }

  template <bool Whole, int Count>
  STEELKIT_FUNC void apply(uint (&x)[kRows][Count], int k, int valid, int) {
    STEELKIT_UNROLL
    for (int i = 0; i < Count; i += 4) {
      uint scales[4];
      if constexpr (Weighted) {
        constexpr Reading kHow = Whole ? Reading::Whole : Reading::ByEights;
        load_pairs<kHow>(scales, weight_from(k + 2 * i), valid - 2 * i);
      }
      STEELKIT_UNROLL
      for (int m = 0; m < kRows; ++m) {
        STEELKIT_UNROLL
        for (int j = i; j < i + 4; j += 2) {
          add_squares(squares[m], x[m][j], x[m][j + 1]);
        }
        STEELKIT_UNROLL
        for (int j = 0; Weighted && j < 4; ++j) {
          asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x[m][i + j]) : "r"(scales[j]));
        }
      }
    }
  }

  // Calls visit(row, the warp's part of its total) in one lane for each row.
  template <typename Visit>
  STEELKIT_FUNC void each_total(int lane, Visit visit) const {
    STEELKIT_UNROLL
    for (int m = 0; m < kRows; ++m) {
      if (lane % 4 == lane / 8) {
        visit(8 * m + lane / 4, lane / 4 % 2 ? squares[m][1] : squares[m][0]);
      }
    }
  }

 private:
  static STEELKIT_FUNC void add_squares(float (&sums)[4], uint low, uint high) {
    mma_sync<bfloat>(sums, {low, 0, high, 0}, low, high);
  }

  STEELKIT_FUNC View<bfloat> weight_from(int k) const { return {prologue.weight + k, 0, 1, 1, 0}; }
};

} // namespace steelkit::hopper
