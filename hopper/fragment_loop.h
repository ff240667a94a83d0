// The hopper loop for a weight and a few rows. Memory sets its time, so there is no pipeline: many
// small warps load the weight straight into registers, and feed it to mma.sync.
//
// Layout: a threadgroup owns BN lines, and its WN warps take turns along K, four runs at a time.
// Lane (r, q) of 8 x 4 has run q, of every eighth row of A and every eighth line from r.
// A sum does not care how K is ordered, so steps pair up in whichever way suits the weight.
//
// An MMA takes eight rows. Where BM is 2, each run of A is cut into four slices to fill them: lane
// (r, q) has slice r / 2 of row r % 2, and so a quarter as much to load. Each slice has sums of its
// own, in which the other slices' rows mean nothing.
#pragma once

#include <steelkit/hopper/partial_sums.h>
#include <steelkit/hopper/runs.h>

namespace steelkit::hopper {

// `Runs` reads the weight. This one is dense, and quant/gemv.h has the other.
template <typename T>
struct DenseRuns {
  STEELKIT_CONST int kRun = 8;
  STEELKIT_CONST int kApart = 1; // the steps between the halves of a pair

  using Lines = View<T>;
  struct Packed {
    uint pairs[kRun / 2];
  };

  static STEELKIT_FUNC Lines lines_of(View<T> b) { return b.transposed(); }
  static STEELKIT_FUNC bool is_regular(Lines lines) { return lines.has_aligned_rows(16); }
  static STEELKIT_FUNC void assume_regular(Lines& lines) { lines.col_stride = 1; }
  static STEELKIT_FUNC void pin(Lines& lines) { asm volatile("" : "+l"(lines.data)); }

  template <bool Whole>
  static STEELKIT_FUNC Packed load(Lines run, int valid) {
    Packed packed;
    load_pairs<Whole ? Reading::Whole : Reading::ByEights>(packed.pairs, run, valid);
    return packed;
  }

  static STEELKIT_FUNC uint pair(const Packed& packed, int i) { return packed.pairs[i]; }
};

template <typename T, typename Shape, typename Runs, typename Prologue = NoPrologue>
struct FragmentLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  static_assert(
      Shape::WM == 1 && Shape::BN % 8 == 0 && kSides * Shape::BN % 16 == 0 && Shape::BK % 128 == 0,
      "BN must be a multiple of 16, or of 8 if gated, and BK of 128, and WM must be 1");
  static_assert(
      Shape::BM % 8 == 0 ||
          (Shape::BM == 2 && Runs::kRun == 64 && Runs::kApart <= 8 && Shape::BK % 256 == 0),
      "BM must be a multiple of 8, or 2 with codes of 2 bits or more and BK a multiple of 256");

  using Rows = RowRuns<T, Shape::BM, Prologue>;

  // A last column has the warp's part of the row's total.
  using Parts = PartialSums<Shape, Rows::kScalesSums>;
  using Storage = WithFactors<Parts, Prologue, Shape::BM>;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker,
      Prologue prologue = {}) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    STEELKIT_ROLLED
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const auto tile = wiring.tile(i);
      Sums sums = {};
      Rows rows = Rows::template of<kThreads>(prologue, tile, storage, worker);
      const bool regular = rows.is_regular(tile.a) && Runs::is_regular(Runs::lines_of(tile.b[0])) &&
          Runs::is_regular(Runs::lines_of(tile.b[kSides - 1]));
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        int k = span.begin + worker.simdgroup * kTurn;
        if (regular) {
          k = add_turns<Shape::BK / kTurn, true>(sums, rows, tile, k, span.end, worker.lane);
          k = add_turns<1, true>(sums, rows, tile, k, span.end, worker.lane);
        }
        add_turns<1, false>(sums, rows, tile, k, span.end, worker.lane);
      }
      write(sums, rows, tile, epilogue, storage.own, worker);
    }
  }

 private:
  STEELKIT_CONST int kRun = Runs::kRun;
  STEELKIT_CONST int kTurn = 4 * kRun;
  STEELKIT_CONST int kApart = Runs::kApart;
  STEELKIT_CONST int kSlices = ceil_div(8, Shape::BM);
  STEELKIT_CONST int kSlice = kRun / kSlices; // steps
  STEELKIT_CONST int kRows = ceil_div(Shape::BM, 8); // of a lane
  STEELKIT_CONST int kLines = kSides * Shape::BN / 8; // likewise
  // Registers are short, except for eight rows' runs of 32 codes, as they lie.
  STEELKIT_CONST bool kCrowded = kRows > 1 || kRun != 32 || HasPrologue<Prologue>::kValue;
  STEELKIT_CONST Reading kRagged = kCrowded ? Reading::ByEights : Reading::AtOnce;

  using Packed = typename Runs::Packed;
  using Sums = typename Parts::Sums[kSlices];
  using Pairs = uint[kRows][kSlice / 2];

  template <int M = 0, typename Body>
  static STEELKIT_FUNC void each_row(Body body) {
    body(M);
    if constexpr (M + 1 < kRows) {
      each_row<M + 1>(body);
    }
  }

  // The warp's turns from step `k`, `Turns` at a time, with all their loads ahead of their use.
  // Returns where it stopped: `Whole` turns need regular strides, and leave a ragged end.
  template <int Turns, bool Whole, typename Work>
  static STEELKIT_FUNC int
  add_turns(Sums& sums, Rows& rows, const Work& tile, int k, int end, int lane) {
    constexpr int kStride = Shape::WN * kTurn;
    constexpr int kReach = Whole ? (Turns - 1) * kStride + kTurn : 1;
    if (k + kReach > end) {
      return k;
    }
    if constexpr (kCrowded) {
      asm volatile("" : "+r"(k), "+r"(lane)); // or every call's addresses are hoisted, and spill
    }
    // Rows and lines past the edge repeat the last one, into sums that are never stored.
    const int offset = lane % 4 * kRun;
    const int skipped = uint(lane) / 4 / Shape::BM % kSlices * kSlice;
    View<T> a[kRows];
    each_row([&](int m) {
      const int row = lesser(row_of<Shape::BM>(m, lane), tile.rows - 1);
      a[m] = tile.a.from(tile.origin.row + row, k + offset + skipped);
      a[m].col_stride = Whole ? 1 : a[m].col_stride;
    });
    typename Runs::Lines lines[kLines];
    STEELKIT_UNROLL
    for (int j = 0; j < kLines; ++j) {
      const int line = tile.origin.col + lesser(j * 8 % Shape::BN + lane / 4, tile.cols - 1);
      lines[j] = Runs::lines_of(tile.b[j * 8 / Shape::BN]).from(line, k + offset);
      if (Whole) {
        Runs::assume_regular(lines[j]);
      }
    }

    STEELKIT_ROLLED
    for (; k + kReach <= end; k += Turns * kStride) {
      const int valid = Whole ? kRun : end - k - offset;
      Packed packed[Turns][kLines];
      STEELKIT_UNROLL
      for (int j = 0; j < kLines; ++j) {
        Runs::pin(lines[j]); // or the compiler works each address out afresh from the indices
        STEELKIT_UNROLL
        for (int turn = 0; turn < Turns; ++turn, lines[j] = lines[j].from(0, kStride)) {
          packed[turn][j] = Runs::template load<Whole>(lines[j], valid);
        }
        if constexpr (Whole && Shape::BK == kTurn && kRows == 1) {
          if (k + kStride + kReach <= end) {
            Runs::prefetch(lines[j]); // a second turn in flight, which takes no registers
          }
        }
      }
      STEELKIT_UNROLL
      for (int turn = 0; turn < Turns; ++turn) {
        const int left = Whole ? kSlice : valid - skipped;
        Pairs x;
        each_row([&](int m) { load_pairs<Whole ? Reading::Whole : kRagged>(x[m], a[m], left); });
        rows.template apply<Whole>(x, k + turn * kStride + offset + skipped, left, lane);
        multiply_add(sums, packed[turn], x);
        each_row([&](int m) { a[m] = a[m].from(0, kStride); });
      }
    }
    return k;
  }

  static STEELKIT_FUNC uint activations(const uint (&x)[kSlice / 2], int pair) {
    const int step = step_of<kApart>(pair);
    const uint halves = step % 2 ? 0x7632 : 0x5410;
    return kApart == 1 ? x[pair] : __byte_perm(x[step / 2], x[(step + kApart) / 2], halves);
  }

  static STEELKIT_FUNC void
  multiply_add(Sums& sums, const Packed (&lines)[kLines], const Pairs& x) {
    STEELKIT_UNROLL
    for (int pair = 0; pair < kRun / 2; pair += 2) {
      STEELKIT_UNROLL
      for (int j = 0; j < kLines; j += 2) {
        const uint weights[4] = {
            Runs::pair(lines[j], pair), Runs::pair(lines[j + 1], pair),
            Runs::pair(lines[j], pair + 1), Runs::pair(lines[j + 1], pair + 1)};
        each_row([&](int m) {
          const int slice = 2 * pair / kSlice, within = pair % (kSlice / 2);
          const uint low = activations(x[m], within), high = activations(x[m], within + 1);
          mma_sync<T>(sums[slice][(m * kLines + j) / 2], weights, low, high);
        });
      }
    }
  }

  // Into the first. Lane (r, q) has the sums of the MMA's rows 2 q and 2 q + 1: those of slice q.
  static STEELKIT_FUNC void add_slices(Sums& sums, int lane) {
    STEELKIT_UNROLL
    for (int i = 0; i < 4 * Parts::kFragments; ++i) {
      float& total = sums[0][i / 4][i % 4];
      STEELKIT_UNROLL
      for (int slice = 1; slice < kSlices; ++slice) {
        total = lane % 4 == slice ? sums[slice][i / 4][i % 4] : total;
      }
      STEELKIT_UNROLL
      for (int apart = 1; apart < kSlices; apart *= 2) {
        total += metal::simd_shuffle_xor(total, apart);
      }
    }
  }

  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void write(
      Sums& sums, const Rows& rows, const Work& tile, Epilogue epilogue, Parts& parts,
      Worker worker) {
    add_slices(sums, worker.lane);
    parts.put(sums[0], worker);
    if constexpr (Rows::kScalesSums) {
      rows.each_total(worker.lane, [&](int row, float total) {
        parts.values[worker.simdgroup][row][Parts::kCols] = total;
      });
    }
    __syncthreads();
    parts.write(tile, epilogue, worker, [&](int row) {
      if constexpr (Rows::kScalesSums) {
        float of_row = 0;
        STEELKIT_UNROLL
        for (int i = 0; i < Shape::WN * kSlices; ++i) {
          of_row += parts.values[i / kSlices][i % kSlices * Shape::BM + row][Parts::kCols];
        }
        return rows.prologue.factor(of_row, tile.a.cols);
      } else {
        return 1.0f;
      }
    });
    __syncthreads();
  }
};

} // namespace steelkit::hopper
