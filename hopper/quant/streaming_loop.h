// The hopper loop for a few rows and a 4-bit affine weight. Whole stages of codes stay in flight
// while earlier ones are multiplied, which a loop that loads into registers has no room for.
//
// Layout: a threadgroup owns BN lines, and each of its WN warps takes a slice of every block's BK
// steps, for all of those lines.
#pragma once

#include <steelkit/hopper/partial_sums.h>
#include <steelkit/hopper/quant/multistage.h>
#include <steelkit/hopper/quant/nibbles.h>

namespace steelkit::hopper {

template <typename T, typename Shape, typename Format>
struct StreamingLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;

  static_assert(Shape::kSides == 1, "this loop takes no gated product");
  static_assert(
      Shape::WM == 1 && Shape::BM % 8 == 0 && Shape::BN % 16 == 0 && Shape::BK <= 8 * kThreads,
      "WM must be 1, BM a multiple of 8, BN one of 16, and BK at most 256 WN");

  // The padding puts two rows' chunks in different banks.
  using BlockA = PackedLines<T, Shape::BM, Shape::BK, 64>;
  using BlockB = PackedBlock<T, Format, Shape::BN, Shape::BK, true>;
  using Parts = PartialSums<Shape, 4>;

  struct Stage {
    BlockA a;
    BlockB b;
  };

  union Storage {
    Stage stages[kStageCount<Stage>];
    Parts parts;
    char launched[kTileBytes]; // so that the launch supplies it, whatever the tile
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    STEELKIT_ROLLED
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      typename Parts::Sums sums = {};
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        add_span(sums, tile, span, storage, worker);
      }
      storage.parts.put(sums, worker);
      storage.parts.write(tile, epilogue, worker, [](int) { return 1.0f; });
    }
  }

 private:
  STEELKIT_CONST int kSlice = Shape::BK / Shape::WN;
  STEELKIT_CONST int kEights = Shape::BM / 8;
  STEELKIT_CONST int kSixteens = Shape::BN / 16;

  template <typename Work>
  static STEELKIT_FUNC void add_span(
      typename Parts::Sums& sums, const Work& tile, Span span, Storage& storage, Worker worker) {
    View<T> rows = tile.a.from(tile.origin.row, span.begin);
    rows.cols = span.end - span.begin;
    LineCopier<BlockA, kThreads> a(rows, worker.index());
    typename BlockB::template Copier<kThreads> b(
        tile.b[0].from(tile.origin.col, span.begin), worker.index());
    const auto copy = [&](Stage& stage, auto regular) {
      b.template copy_next<true, regular>(stage.b);
      a.template copy<regular>(stage.a);
      a.template next<true, regular>();
    };
    const auto use = [&](int, const Stage& stage) { add_block(sums, stage, worker); };
    const bool regular = a.is_regular() && b.is_regular();
    run_multistage(storage.stages, ceil_div(rows.cols, Shape::BK), regular, copy, use);
  }

  static STEELKIT_FUNC void
  add_block(typename Parts::Sums& sums, const Stage& stage, Worker worker) {
    const int k = worker.simdgroup * kSlice;
    NibbleRows<T, Format, kEights, kSlice> rows;
    STEELKIT_UNROLL
    for (int i = 0; i < kEights * kSlice / 32; ++i) {
      const int m = i % kEights, chunk = i / kEights;
      const T* row = stage.a.values[8 * m + worker.lane / 4];
      const uint4 eight = reinterpret_cast<const uint4*>(row + k)[4 * chunk + worker.lane % 4];
      memcpy(rows.x[m][chunk], &eight, sizeof(eight));
    }
    rows.prepare();
    STEELKIT_UNROLL
    for (int j = 0; j < kSixteens; ++j) {
      const auto of_eight = [&](int m) { return sums[m * kSixteens + j]; };
      rows.multiply_add(of_eight, stage.b, 16 * j, k, worker.lane);
    }
  }
};

} // namespace steelkit::hopper
