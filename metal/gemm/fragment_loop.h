// The steel layer's "fragments" loop, for a weight and up to 32 rows. Nothing is staged: a lane
// reads its own runs of the weight, dense or quantized, and makes fragments of them. A tile is one
// simdgroup's sums, and the WN simdgroups take turns along K and add theirs up at the end.
//
// It computes the transposed product, W X^T, so that all of a lane's weights lie in one line. A
// product does not care which step of K sits in which fragment, so a block's are dealt out to make
// each lane's share adjacent: slot s of fragment j is step s * BK / 8 + j.
//
// Layout: any strides. Contiguous lines along K are the fast ones.
// Bounds: a tile has one span. Nothing outside a tile's views is read, and only its rows and cols
// are written.
#pragma once

#include <steelkit/gemm/mma.h>
#include <steelkit/gemm/sliced_k.h>
#include <steelkit/quant/codes.h>

namespace steelkit {

template <typename T, typename Shape, typename Whole, typename Prologue = NoPrologue>
struct FragmentLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSides = Shape::kSides;

  static_assert(Shape::BM % 8 == 0 && Shape::BN % 8 == 0, "BM and BN must be multiples of 8");
  static_assert(Shape::BK % 32 == 0 && Whole::K, "BK must be a multiple of 32, and divide K");

  using Slices = SlicedK<Shape, Fragment::kSize, Prologue>;
  using Storage = typename Slices::Storage;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker,
      Prologue prologue = {}) {
    static_assert(!Wiring::kScaled, "this loop takes no scaled spans");
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      if (tile.a.is_near() && lines_of(tile.b[0]).is_near() && lines_of(tile.b[kLast]).is_near()) {
        run_columns<Shape::BN, true>(wiring, tile, 0, prologue, epilogue, storage, worker);
        continue;
      }
      // Other strides have more to keep, and so get fewer sums at a time.
      STEELKIT_ROLLED
      for (int left = 0; left < tile.cols; left += Fragment::kSize) {
        run_columns<Fragment::kSize, false>(
            wiring, tile, left, prologue, epilogue, storage, worker);
      }
    }
  }

 private:
  STEELKIT_CONST int TM = Shape::BM / Fragment::kSize;
  STEELKIT_CONST int kLast = kSides - 1;
  STEELKIT_CONST int kDepth = Shape::BK / Fragment::kSize; // fragments in a block

  // A fragment's rows are lines of the weight, and its columns are rows of A.
  template <int Cols>
  struct Sums {
    STEELKIT_CONST int TN = Cols / Fragment::kSize;
    STEELKIT_CONST int kAcross = kSides * TN;

    Fragment::Matrix fragments[TM][kAcross];
    RowTotals<Prologue, 2 * TM> rows; // a lane has two of each fragment's

    STEELKIT_FUNC void add(int m, int n, Fragment::Matrix w, Fragment::Matrix x) thread {
      metal::simdgroup_multiply_accumulate(fragments[m][n], w, x, fragments[m][n]);
    }
  };

  // What differs between the two kinds of weight. Quantized ones are summed over their range.
  static STEELKIT_FUNC View<T> lines_of(View<T> b) { return b.transposed(); }
  static STEELKIT_FUNC constexpr float range_of(View<T>) { return 1; }

  template <int N>
  static STEELKIT_FUNC float over_range(const thread Run<T, N>& run, int i) { return run.at(i); }

  template <typename Format>
  static STEELKIT_FUNC QuantizedView<Format> lines_of(QuantizedView<Format> b) { return b; }

  template <typename Format>
  static STEELKIT_FUNC constexpr float range_of(QuantizedView<Format>) {
    return QuantizedRun<Format, 8>::kRange;
  }

  template <typename Format, int N>
  static STEELKIT_FUNC float over_range(const thread QuantizedRun<Format, N>& run, int i) {
    return run.over_range(i);
  }

  // The tile's `Cols` columns from `left` on.
  template <int Cols, bool Near, typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run_columns(
      const thread Wiring& wiring, const thread typename Wiring::Work& tile, int left,
      Prologue prologue, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    const auto gate = lines_of(tile.b[0]), up = lines_of(tile.b[kLast]);
    const int top = tile.origin.row, first = tile.origin.col + left;
    Sums<Cols> sums;
    sums.rows = {prologue, {}};
    STEELKIT_UNROLL
    for (int i = 0; i < TM * Sums<Cols>::kAcross; ++i) {
      sums.fragments[i % TM][i / TM] = Fragment::of(0.0f, 0.0f);
    }

    const Span span = wiring.span(tile, {});
    constexpr int kBlock = Near ? Shape::BK : Fragment::kSize;
    STEELKIT_STREAMING
    for (int k = span.begin + worker.simdgroup * kBlock; k < span.end; k += Shape::WN * kBlock) {
      if constexpr (Near) {
        add_block(
            sums, tile.a.near(top).template unclamped_if<Whole::M>(),
            gate.near(first).template unclamped_if<Whole::N>(),
            up.near(first).template unclamped_if<Whole::N>(), k, worker.lane);
      } else {
        add_elements(sums, tile.a.from(top, 0), gate, up, first, k, worker.lane);
      }
    }
    write_totals(sums, range_of(gate), tile, left, epilogue, storage, worker);
  }

  template <typename Totals, typename Lines>
  static STEELKIT_FUNC void
  add_block(thread Totals& sums, NearView<T> a, Lines gate, Lines up, int k, int lane) {
    constexpr int TN = Totals::TN, kAcross = Totals::kAcross;
    const int row = Fragment::row(lane), col = Fragment::col(lane);
    decltype(gate.template run<2 * kDepth>(0, 0)) weights[kAcross];
    STEELKIT_UNROLL
    for (int n = 0; n < kAcross; ++n) {
      const int line = n % TN * Fragment::kSize + row;
      weights[n] = (n < TN ? gate : up).template run<2 * kDepth>(line, k + col * kDepth);
    }
    decltype(sums.rows.take(0, Run<T, kDepth>(), 0)) x[2 * TM];
    STEELKIT_UNROLL
    for (int i = 0; i < 2 * TM; ++i) {
      const int line = i / 2 * Fragment::kSize + col + i % 2, step = k + row * kDepth;
      x[i] = sums.rows.take(i, a.template run<kDepth>(line, step), step);
    }

    STEELKIT_UNROLL
    for (int i = 0; i < kDepth * kAcross * TM; ++i) {
      const int j = i / (kAcross * TM), n = i / TM % kAcross, m = i % TM;
      sums.add(
          m, n, Fragment::of(over_range(weights[n], j), over_range(weights[n], kDepth + j)),
          Fragment::of(x[2 * m].at(j), x[2 * m + 1].at(j)));
    }
  }

  // Eight steps of the eight lines from `first`, from any strides.
  template <typename Totals, typename Lines>
  static STEELKIT_FUNC void
  add_elements(thread Totals& sums, View<T> a, Lines gate, Lines up, int first, int k, int lane) {
    const int row = Fragment::row(lane), col = Fragment::col(lane);
    if constexpr (HasPrologue<Prologue>::kValue) {
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * TM; ++i) {
        sums.rows.add(i, a.element(i / 2 * Fragment::kSize + col + i % 2, k + row));
      }
    }
    STEELKIT_UNROLL
    for (int i = 0; i < kSides * TM; ++i) {
      const Lines lines = i < TM ? gate : up;
      const float over = 1 / range_of(lines);
      const int top = i % TM * Fragment::kSize + col;
      sums.add(
          i % TM, i / TM,
          Fragment::of(
              over * lines.element(first + row, k + col),
              over * lines.element(first + row, k + col + 1)),
          Fragment::of(
              sums.rows.applied(a.element(top, k + row), k + row),
              sums.rows.applied(a.element(top + 1, k + row), k + row)));
    }
  }

  // Eight rows at a time.
  template <typename Totals, typename Work, typename Epilogue>
  static STEELKIT_FUNC void write_totals(
      thread Totals& sums, float range, const thread Work& tile, int left, Epilogue epilogue,
      threadgroup Storage& storage, Worker worker) {
    constexpr int TN = Totals::TN;
    STEELKIT_UNROLL
    for (int m = 0; m < TM; ++m) {
      Slices::wait();
      STEELKIT_UNROLL
      for (int i = 0; i < 2 * Totals::kAcross; ++i) {
        const int line = i / 2 % TN * Fragment::kSize + Fragment::row(worker.lane);
        storage.sums[worker.simdgroup][i / 2 / TN][Fragment::col(worker.lane) + i % 2][line] =
            sums.fragments[m][i / 2].thread_elements()[i % 2];
      }
      if constexpr (HasPrologue<Prologue>::kValue) {
        store_total(sums.rows.parts[2 * m], Fragment::col(worker.lane), storage, worker);
        store_total(sums.rows.parts[2 * m + 1], Fragment::col(worker.lane) + 1, storage, worker);
      }
      const GridCell corner = {m * Fragment::kSize, left};
      Slices::template write<TN * Fragment::kSize>(
          storage, range, tile, corner, epilogue, worker, sums.rows.prologue);
    }
  }

  // The eight lanes down a fragment's column each have a part of that row's total.
  static STEELKIT_FUNC void
  store_total(float part, int row, threadgroup Storage& storage, Worker worker) {
    part += metal::simd_shuffle_xor(part, ushort(2));
    part += metal::simd_shuffle_xor(part, ushort(4));
    part += metal::simd_shuffle_xor(part, ushort(16));
    if (Fragment::row(worker.lane) == 0) {
      storage.sums[worker.simdgroup][0][row][Shape::BN] = part;
    }
  }
};

} // namespace steelkit
