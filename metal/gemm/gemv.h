// The matrix-vector main loop, for tiles with a few rows or a few columns. Every layer uses it.
//
// The tile's short side is the "vectors", its long side the "matrix"; both are seen as lines along
// K. The matrix is read once, straight into registers, in runs along whichever axis is contiguous.
#pragma once

#include <steelkit/core/tile.h>

namespace steelkit {

template <typename T, typename Shape, typename Expected>
struct GemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSimdgroups = Shape::WM * Shape::WN;
  STEELKIT_CONST bool kFewRows = Shape::BM <= Shape::BN;
  STEELKIT_CONST int kVectors = kFewRows ? Shape::BM : Shape::BN;
  STEELKIT_CONST int kLines = kFewRows ? Shape::BN : Shape::BM;
  STEELKIT_CONST int kRun = 16 / sizeof(T);

  static_assert(kLines % kSimdgroups == 0, "the tile's long side must divide among the simdgroups");
  static_assert(
      kLines % kRun == 0 && kLanes % (kLines / kRun) == 0,
      "the tile's long side must be a power of two, of 16 to 512 bytes");
  static_assert(Shape::BK % kRun == 0, "BK must be a multiple of 16 bytes");

  struct Storage {
    float sums[kSimdgroups][kVectors][kLines];
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      View<T> a = tile.a.from(tile.origin.row, 0);
      View<T> b = tile.b.from(0, tile.origin.col);
      a.rows = tile.rows;
      b.cols = tile.cols;

      const bool k_is_contiguous = kFewRows ? b.template is_column_major<Expected::B>()
                                            : !a.template is_column_major<Expected::A>();
      const View<T> sides[2] = {a, b.transposed()};
      const View<T> vectors = sides[kFewRows ? 0 : 1];
      const View<T> matrix = sides[kFewRows ? 1 : 0];
      if (k_is_contiguous) {
        dot_products(wiring, tile, vectors, matrix, epilogue, worker);
      } else {
        scaled_sums(wiring, tile, vectors, matrix.transposed(), epilogue, storage, worker);
      }
    }
  }

 private:
  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void
  write(const thread Work& tile, Epilogue epilogue, int vector, int line, float y) {
    const int row = kFewRows ? vector : line;
    const int col = kFewRows ? line : vector;
    if (row < tile.rows && col < tile.cols) {
      tile.out.write(row, col, epilogue.apply(y, tile.origin.moved(row, col)));
    }
  }

  // The matrix is contiguous along K. A simdgroup owns kOwned lines, and its lanes spread along K.
  STEELKIT_CONST int kOwned = kLines / kSimdgroups;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void dot_products(
      const thread Wiring& wiring,
      const thread typename Wiring::Work& tile,
      View<T> vectors,
      View<T> matrix,
      Epilogue epilogue,
      Worker worker) {
    const int first = worker.simdgroup * kOwned;
    const View<T> owned = matrix.from(first, 0);
    if (owned.rows <= 0) {
      return;
    }

    float sums[kVectors][kOwned] = {};
    for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
      int rest = span.begin;
      if (vectors.from(0, span.begin).template has_runs<kRun>() &&
          owned.from(0, span.begin).template has_runs<kRun>()) {
        rest = span.end - (span.end - span.begin) % kRun;
        STEELKIT_STREAMING
        for (int k = span.begin + worker.lane * kRun; k < rest; k += kLanes * kRun) {
          add_products<kRun>(sums, vectors, owned, k);
        }
      }
      STEELKIT_STREAMING
      for (int k = rest + worker.lane; k < span.end; k += kLanes) {
        add_products<1>(sums, vectors, owned, k);
      }
    }

    // Lane i keeps total i, so that the epilogue is compiled once and the stores are adjacent.
    static_assert(kVectors * kOwned <= kLanes, "a simdgroup can own at most 32 results");
    float mine = 0;
    STEELKIT_UNROLL
    for (int i = 0; i < kVectors * kOwned; ++i) {
      const float total = metal::simd_sum(sums[i / kOwned][i % kOwned]);
      mine = worker.lane == i ? total : mine;
    }
    write(tile, epilogue, worker.lane / kOwned, first + worker.lane % kOwned, mine);
  }

  template <int N>
  static STEELKIT_FUNC void
  add_products(thread float (&sums)[kVectors][kOwned], View<T> vectors, View<T> owned, int k) {
    Run<T, N> lines[kOwned];
    STEELKIT_UNROLL
    for (int line = 0; line < kOwned; ++line) {
      lines[line] = owned.template run_or_zeros<N>(line, k);
    }
    STEELKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Run<T, N> x = vectors.template run_or_zeros<N>(v, k);
      STEELKIT_UNROLL
      for (int i = 0; i < kOwned * N; ++i) {
        sums[v][i / N] += float(x.values[i % N]) * float(lines[i / N].values[i % N]);
      }
    }
  }

  // The matrix, here K x lines, is contiguous across its lines. kAcross lanes cover them with one
  // run each, and all the other lanes and simdgroups spread along K.
  STEELKIT_CONST int kAcross = kLines / kRun;

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void scaled_sums(
      const thread Wiring& wiring,
      const thread typename Wiring::Work& tile,
      View<T> vectors,
      View<T> matrix,
      Epilogue epilogue,
      threadgroup Storage& storage,
      Worker worker) {
    const int first = worker.lane % kAcross * kRun;
    const bool as_vector = first + kRun <= matrix.cols && matrix.template has_runs<kRun>();

    float sums[kVectors][kRun] = {};
    for (Span span = wiring.span(tile, 0); !span.empty(); span = wiring.span(tile, span.end)) {
      const Span mine = {span.begin + worker.index() / kAcross, span.end};
      if (as_vector) {
        add_scaled<true>(sums, vectors, matrix, first, mine);
      } else if (first < matrix.cols) {
        add_scaled<false>(sums, vectors, matrix, first, mine);
      }
    }

    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); // the last tile has been read
    STEELKIT_UNROLL
    for (int i = 0; i < kVectors * kRun; ++i) {
      float sum = sums[i / kRun][i % kRun];
      STEELKIT_UNROLL
      for (int distance = kAcross; distance < kLanes; distance *= 2) {
        sum += metal::simd_shuffle_xor(sum, ushort(distance));
      }
      if (worker.lane < kAcross) {
        storage.sums[worker.simdgroup][i / kRun][first + i % kRun] = sum;
      }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);

    for (int i = worker.index(); i < kVectors * kLines; i += kThreads) {
      float total = 0;
      STEELKIT_UNROLL
      for (int simdgroup = 0; simdgroup < kSimdgroups; ++simdgroup) {
        total += storage.sums[simdgroup][i / kLines][i % kLines];
      }
      write(tile, epilogue, i / kLines, i % kLines, total);
    }
  }

  template <bool AsVector>
  static STEELKIT_FUNC void add_scaled(
      thread float (&sums)[kVectors][kRun], View<T> vectors, View<T> matrix, int first, Span span) {
    STEELKIT_STREAMING
    for (int k = span.begin; k < span.end; k += kThreads / kAcross) {
      Run<T, kRun> run = {};
      if (AsVector) {
        run = matrix.template run<kRun>(k, first);
      } else {
        STEELKIT_UNROLL
        for (int i = 0; i < kRun; ++i) {
          if (first + i < matrix.cols) {
            run.values[i] = *matrix.at(k, first + i);
          }
        }
      }
      STEELKIT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float x = float(vectors.template run_or_zeros<1>(v, k).values[0]);
        STEELKIT_UNROLL
        for (int i = 0; i < kRun; ++i) {
          sums[v][i] += x * float(run.values[i]);
        }
      }
    }
  }
};

} // namespace steelkit
