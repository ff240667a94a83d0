// The matrix-vector main loop for a quantized weight and a few rows. Weights are never formed:
//
//   sum of x (scale * element + bias)  =  scale * sum of x element  +  bias * sum of x
//
// Layout: a simdgroup owns kOwned lines of the weight, and its lanes spread along K.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/gemm/gemv.h>
#include <steelkit/quant/codes.h>

namespace steelkit {

template <typename T, typename Shape, typename Format, typename Prologue = NoPrologue>
struct QuantizedGemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker,
      Prologue prologue = {}) {
    static_assert(!Wiring::kScaled, "a quantized product takes no scaled spans");
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      if (worker.simdgroup * kOwned >= tile.cols) {
        continue;
      }
      const int first = tile.origin.col + worker.simdgroup * kOwned;
      const QuantizedView<Format> gate = tile.b[0], up = tile.b[kSides - 1];

      float sums[kRows][kSides * kOwned] = {};
      Totals totals = {prologue, {}};
      if (tile.a.is_near() && gate.is_near() && up.is_near()) {
        const NearView<T> rows = tile.a.near(tile.origin.row);
        const NearQuantizedView<Format> owned[2] = {gate.near(first), up.near(first)};
        for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
          STEELKIT_STREAMING
          for (int k = span.begin + worker.lane * kRun; k < span.end; k += kLanes * kRun) {
            add_runs(sums, totals, rows, owned, k);
          }
        }
        STEELKIT_UNROLL
        for (int j = 0; j < kRows * kSides * kOwned; ++j) {
          sums[j % kRows][j / kRows] *= Weights::kRange;
        }
      } else {
        for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
          const Span own = {span.begin + worker.lane, span.end};
          DenseLoop::add_elements(
              sums, totals, tile.a.from(tile.origin.row, 0), gate, up, first, own);
        }
      }
      DenseLoop::write_totals(sums, totals, tile, epilogue, worker);
    }
  }

 private:
  using DenseLoop = GemvLoop<T, Shape, Layouts<Layout::RowMajor, Layout::ColumnMajor>, Prologue>;
  using Totals = typename DenseLoop::Totals;

  STEELKIT_CONST int kRows = Shape::BM;
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kOwned = DenseLoop::kOwned;
  // A lane's share of a line, in a step of BK.
  STEELKIT_CONST int kRun = lesser(Shape::BK > 512 ? 32 : Shape::BK > 256 ? 16 : 8, Format::kGroup);

  using Weights = QuantizedRun<Format, kRun>;

  // One mask readies two codes, half a word apart. After a prologue, narrow ones are taken
  // together: no register is free to keep the second for later.
  STEELKIT_CONST int kPerWord = 32 / Format::kBits;
  STEELKIT_CONST bool kInPairs =
      HasPrologue<Prologue>::kValue && Format::kBits <= 2 && kRun >= kPerWord;

  static_assert(Shape::BM <= Shape::BN, "a quantized matrix-vector product needs few rows");

  // sums += the products of one run from step `k`, over kRange. Each x takes its code's step(),
  // once for all the lines.
  static STEELKIT_FUNC void add_runs(
      thread float (&sums)[kRows][kSides * kOwned],
      thread Totals& totals,
      NearView<T> rows,
      const thread NearQuantizedView<Format> (&owned)[2],
      int k) {
    Weights lines[kSides * kOwned];
    STEELKIT_UNROLL
    for (int line = 0; line < kSides * kOwned; ++line) {
      lines[line] = owned[line / kOwned].template run<kRun>(line % kOwned, k);
    }
    STEELKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto x = totals.take(row, rows.template run<kRun>(row, k), k);
      float total = -0.0f;
      float dots[kSides * kOwned];
      STEELKIT_UNROLL
      for (int n = 0; n < kRun; ++n) {
        const int i = kInPairs ? n - n % kPerWord + n % kPerWord / 2 + n % 2 * kPerWord / 2 : n;
        total += x.at(i);
        STEELKIT_UNROLL
        for (int line = 0; line < kSides * kOwned; ++line) {
          dots[line] =
              (i ? dots[line] : -0.0f) + x.at(i) * Weights::step(i) * lines[line].reduced(i);
        }
      }
      STEELKIT_UNROLL
      for (int line = 0; line < kSides * kOwned; ++line) {
        sums[row][line] += lines[line].scale * dots[line];
        if (Format::kAffine) {
          sums[row][line] += lines[line].bias * (total * (1 / Weights::kRange));
        }
      }
    }
  }
};

} // namespace steelkit
