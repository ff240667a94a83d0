// The hopper loop for a few rows and a 4-bit affine weight. Whole stages of codes stay in flight
// while earlier ones are multiplied, which a loop that loads into registers has no room for.
//
// Layout: a threadgroup owns BN lines, and each of its WN consumer warps takes a slice of every
// block's BK steps, for all of those lines.
#pragma once

#include <steelkit/hopper/partial_sums.h>
#include <steelkit/hopper/quant/multistage.h>
#include <steelkit/hopper/quant/nibbles.h>

namespace steelkit::hopper {

template <typename T, typename Shape, typename Format>
struct StreamingLoop {
  static_assert(Shape::kSides == 1, "this loop takes no gated product");
  static_assert(
      Shape::WM == 1 && Shape::BM % 8 == 0 && Shape::BN % 16 == 0 && Shape::BK <= 1024,
      "WM must be 1, BM a multiple of 8, BN one of 16, and BK at most 1024");

  // The padding puts two rows' chunks in different banks.
  using BlockA = PackedLines<T, Shape::BM, Shape::BK, 64>;
  using BlockB = PackedBlock<T, Format, Shape::BN, Shape::BK, true>;
  using Parts = PartialSums<Shape, 4>;

  struct Stage {
    BlockA a;
    BlockB b;
  };

  using Pipeline = Multistage<Stage, Shape::WN>;
  using Storage = typename Pipeline::template Storage<Parts>;
  STEELKIT_CONST int kThreads = Pipeline::kThreads;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    const auto each_tile = [&](auto body) {
      STEELKIT_ROLLED
      for (int i = worker.group; i < wiring.count(); i += worker.groups) {
        body(wiring.tile(i));
      }
    };
    const auto copy = [&](Pipeline& pipeline, const auto& tile, int index) {
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        copy_span(pipeline, tile, span, index);
      }
    };
    const auto use = [&](Pipeline& pipeline, const auto& tile) {
      typename Parts::Sums sums = {};
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        pipeline.consume(
            blocks(span), [&](const Stage& stage, int) { add_block(sums, stage, worker); });
      }
      Pipeline::consumer_barrier();
      storage.scratch.put(sums, worker);
      Pipeline::consumer_barrier();
      storage.scratch.write(tile, epilogue, worker, [](int) { return 1.0f; });
    };
    Pipeline::run(storage, worker, each_tile, copy, use);
  }

 private:
  STEELKIT_CONST int kSlice = Shape::BK / Shape::WN;
  STEELKIT_CONST int kEights = Shape::BM / 8;
  STEELKIT_CONST int kSixteens = Shape::BN / 16;
  STEELKIT_CONST int kPrefetch = 128; // a block's runs are long already, and more only slows them

  static STEELKIT_FUNC int blocks(Span span) { return ceil_div(span.end - span.begin, Shape::BK); }

  template <typename Work>
  static STEELKIT_FUNC void copy_span(Pipeline& pipeline, const Work& tile, Span span, int index) {
    View<T> rows = tile.a.from(tile.origin.row, span.begin);
    rows.cols = span.end - span.begin;
    LineCopier<BlockA, kProducerThreads, kPrefetch> a(rows, index);
    typename BlockB::template Copier<kProducerThreads, kPrefetch> b(
        tile.b[0].from(tile.origin.col, span.begin), index);
    const auto copy = [&](Stage& stage, auto regular) {
      b.template copy_next<true, regular>(stage.b);
      a.template copy<regular>(stage.a);
      a.template next<true, regular>();
    };
    pipeline.produce(blocks(span), a.is_regular() && b.is_regular(), copy);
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
