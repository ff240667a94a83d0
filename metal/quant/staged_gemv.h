// The matrix-vector main loop for one row, a prologue and a quantized weight. It multiplies as
// quant/gemv.h does, where every simdgroup would apply the prologue to the whole row. Here they
// share that work: at each step, each stages one piece of every lane's run in threadgroup memory.
//
// Layout: a simdgroup owns kOwned lines of the weight, and its lanes spread along K.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
// Every thread of the threadgroup must take part.
#pragma once

#include <steelkit/gemm/gemv.h>
#include <steelkit/quant/codes.h>

namespace steelkit {

template <typename T, typename Shape, typename Format, typename Prologue>
struct StagedGemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSimdgroups = Shape::WM * Shape::WN;
  // A lane's share of a line in a step of BK, and a simdgroup's piece of that.
  STEELKIT_CONST int kRun = lesser(Shape::BK > 512 ? 32 : Shape::BK > 256 ? 16 : 8, Format::kGroup);
  STEELKIT_CONST int kPiece = kRun / kSimdgroups;
  STEELKIT_CONST int kVector = lesser(kPiece, 4);

  static_assert(Shape::BM == 1, "a staged matrix-vector product has one row");
  static_assert(kRun % kSimdgroups == 0, "a lane's run must divide among the simdgroups");

  // Adjacent lanes have adjacent vectors, so they meet in no bank.
  struct alignas(16) Storage {
    Run<float, kVector> x[kRun / kVector][kLanes];
    Run<float, kSimdgroups> parts[kLanes]; // of a sum for each lane, one from each simdgroup
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker,
      Prologue prologue) {
    static_assert(!Wiring::kScaled, "a quantized product takes no scaled spans");
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      const typename Wiring::Work tile = wiring.tile(i);
      // A simdgroup with no lines repeats the last, since it must still stage its pieces.
      const int first = tile.origin.col + lesser(worker.simdgroup * kOwned, tile.cols - 1);
      const QuantizedView<Format> gate = tile.b[0], up = tile.b[kSides - 1];
      const Span span = wiring.span(tile, {});

      float sums[1][kLines] = {};
      Totals totals = {prologue, {}};
      if (!span.empty() && tile.a.is_near() && gate.is_near() && up.is_near()) {
        const NearView<T> row = tile.a.near(tile.origin.row);
        const NearQuantizedView<Format> owned[2] = {gate.near(first), up.near(first)};
        // A step is loaded at the end of the one before. At its own start, a compiler would move
        // some of the loads past the barriers, and wait for memory twice.
        Step step = load(row, owned, prologue, span, worker);
        synchronize(); // the last tile has been read
        STEELKIT_STREAMING
        for (int k = span.begin; k + kStep < span.end; k += kStep) {
          stage(step, totals, storage, worker);
          synchronize();
          multiply_add(sums[0], step, storage, worker.lane);
          step = load(row, owned, prologue, {k + kStep, span.end}, worker);
          synchronize();
        }
        // The last step is peeled, since it has nothing to load.
        stage(step, totals, storage, worker);
        synchronize();
        multiply_add(sums[0], step, storage, worker.lane);
        synchronize();
        STEELKIT_UNROLL
        for (int line = 0; line < kLines; ++line) {
          sums[0][line] *= Weights::kRange;
        }
        storage.parts[worker.lane].values[worker.simdgroup] = totals.parts[0];
        synchronize();
        totals.parts[0] = sum_of<kSimdgroups>(storage.parts[worker.lane]);
      } else {
        const Span own = {span.begin + worker.lane, span.end};
        DenseLoop::add_elements(
            sums, totals, tile.a.from(tile.origin.row, 0), gate, up, first, own);
      }
      DenseLoop::write_totals(sums, totals, tile, epilogue, worker);
    }
  }

 private:
  using DenseLoop = GemvLoop<T, Shape, Layouts<Layout::RowMajor, Layout::ColumnMajor>, Prologue>;
  using Totals = typename DenseLoop::Totals;
  using Weights = QuantizedRun<Format, kRun>;

  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kOwned = DenseLoop::kOwned;
  STEELKIT_CONST int kStep = kLanes * kRun;
  STEELKIT_CONST int kLines = kSides * kOwned;
  // Where pieces are whole halves of codes, all have the same step()s, and are staged with them.
  STEELKIT_CONST bool kStagesSteps = kPiece * Format::kBits % 16 == 0;

  static STEELKIT_FUNC void synchronize() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }

  template <int N>
  static STEELKIT_FUNC float sum_of(Run<float, N> run) {
    float total = -0.0f;
    STEELKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      total += run.at(i);
    }
    return total;
  }

  // A lane's runs of the weight, and its piece of the row, before and after the prologue.
  struct Step {
    Weights lines[kLines];
    Run<T, kPiece> given;
    Run<float, kPiece> piece;
    bool exists;
  };

  // The first step of `span`. A lane past the end repeats the last run, and adds nothing.
  static STEELKIT_FUNC Step load(
      NearView<T> row, const thread NearQuantizedView<Format> (&owned)[2], Prologue prologue,
      Span span, Worker worker) {
    const int wanted = span.begin + worker.lane * kRun, k = lesser(wanted, span.end - kRun);
    const int own = k + worker.simdgroup * kPiece;
    Step step;
    step.given = row.template run<kPiece>(0, own);
    step.piece = prologue.apply(step.given, own);
    STEELKIT_UNROLL
    for (int line = 0; line < kLines; ++line) {
      step.lines[line] = owned[line / kOwned].template run<kRun>(line % kOwned, k);
    }
    step.exists = k == wanted;
    return step;
  }

  static STEELKIT_FUNC void stage(
      const thread Step& step, thread Totals& totals, threadgroup Storage& storage, Worker worker) {
    const float before = totals.parts[0];
    totals.add(0, step.given);
    totals.parts[0] = step.exists ? totals.parts[0] : before;

    STEELKIT_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      const int vector = worker.simdgroup * (kPiece / kVector) + i / kVector;
      storage.x[vector][worker.lane].values[i % kVector] =
          step.piece.at(i) * (kStagesSteps ? Weights::step(i) : 1);
    }
    if (Format::kAffine) {
      storage.parts[worker.lane].values[worker.simdgroup] = sum_of<kPiece>(step.piece);
    }
  }

  // sums += the staged step's products, over kRange.
  static STEELKIT_FUNC void multiply_add(
      thread float (&sums)[kLines], const thread Step& step, const threadgroup Storage& storage,
      int lane) {
    float dots[kLines];
    STEELKIT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float x = storage.x[i / kVector][lane].values[i % kVector];
      STEELKIT_UNROLL
      for (int line = 0; line < kLines; ++line) {
        dots[line] = (i ? dots[line] : -0.0f) +
            x * (kStagesSteps ? 1 : Weights::step(i)) * step.lines[line].reduced(i);
      }
    }
    const float total = Format::kAffine ? sum_of<kSimdgroups>(storage.parts[lane]) : 0;
    STEELKIT_UNROLL
    for (int line = 0; line < kLines; ++line) {
      float sum = sums[line] + step.lines[line].scale * dots[line];
      if (Format::kAffine) {
        sum += step.lines[line].bias * (total * (1 / Weights::kRange));
      }
      sums[line] = step.exists ? sum : sums[line];
    }
  }
};

} // namespace steelkit
