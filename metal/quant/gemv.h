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

template <typename T, typename Shape, typename Format>
struct QuantizedGemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {};

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage&, Worker worker) {
    const int first = worker.simdgroup * kOwned;
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      View<T> rows = tile.a.from(tile.origin.row, 0);
      rows.rows = tile.rows;
      const QuantizedView<Format> owned[2] = {
          tile.b[0].from(tile.origin.col + first, 0),
          tile.b[kSides - 1].from(tile.origin.col + first, 0)};

      float sums[kRows][kSides * kOwned] = {};
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        STEELKIT_STREAMING
        for (int k = span.begin; k < span.end; k += kLanes * kRun) {
          const int mine = k + worker.lane * kRun;
          const bool inside = mine < span.end;
          add_products(sums, rows, owned, inside ? tile.cols - first : 0, mine, worker.lane);
        }
      }
      Totals::write_totals(sums, tile, epilogue, worker);
    }
  }

 private:
  using Totals = GemvLoop<T, Shape, Layouts<Layout::RowMajor, Layout::ColumnMajor>>;

  STEELKIT_CONST int kRows = Shape::BM;
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kOwned = Totals::kOwned;
  STEELKIT_CONST int kRun = kRows == 1 ? 16 : 8; // a lane holds this many values of each row

  static_assert(Shape::BM <= Shape::BN, "a quantized matrix-vector product needs few rows");

  // An integer code is masked but not shifted down within its 16 bits, and x is divided instead.
  static STEELKIT_FUNC constexpr int place(int i) {
    const int shift = i * Format::kBits % 16;
    return Format::kAffine && shift + Format::kBits <= 16 ? shift : 0;
  }

  // One run from step `k`, of the first `lines` that the simdgroup owns.
  static STEELKIT_FUNC void add_products(
      thread float (&sums)[kRows][kSides * kOwned],
      View<T> rows,
      const thread QuantizedView<Format> (&owned)[2],
      int lines,
      int k,
      int lane) {
    float x[kRows][kRun];
    float totals[kRows] = {};
    STEELKIT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Run<T, kRun> run = {};
      if (lines > 0 && row < rows.rows) {
        run = rows.template gathered<kRun>(row, k);
      }
      STEELKIT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        totals[row] += float(run.values[i]);
        x[row][i] = float(run.values[i]) * (1.0f / (1 << place(i)));
      }
    }

    STEELKIT_UNROLL
    for (int slot = 0; slot < kSides * kOwned; ++slot) {
      const int line = slot % kOwned;
      const bool exists = line < lines;
      const auto group = Group<Format>::template of<Format::kGroup / kRun>(
          owned[slot / kOwned], line, k, exists, lane);
      Codes<Format::kBits, kRun> codes = {};
      if (exists) {
        codes = codes.of(owned[slot / kOwned].words, line, k);
      }
      STEELKIT_UNROLL
      for (int row = 0; row < kRows; ++row) {
        float dot = 0;
        STEELKIT_UNROLL
        for (int i = 0; i < kRun; ++i) {
          dot += x[row][i] * Format::element(codes[i] << place(i));
        }
        sums[row][slot] += group.scale * dot + (Format::kAffine ? group.bias * totals[row] : 0);
      }
    }
  }
};

} // namespace steelkit
