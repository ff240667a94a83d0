// The matrix-vector main loop, for tiles with a few rows or a few columns. Every layer uses it.
//
// The tile's short side is the "vectors", its long side the "matrix"; both are seen as lines along
// K. The matrix is read once, straight into registers, in runs along whichever axis is contiguous.
//
// Layout: any strides.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/core/tile.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit {

template <typename T, typename Shape, typename Expected>
struct GemvLoop {
  STEELKIT_CONST int kThreads = Shape::kThreads;
  STEELKIT_CONST int kSimdgroups = Shape::WM * Shape::WN;
  STEELKIT_CONST bool kFewRows = Shape::BM <= Shape::BN;
  STEELKIT_CONST int kVectors = kFewRows ? Shape::BM : Shape::BN;
  STEELKIT_CONST int kLines = kFewRows ? Shape::BN : Shape::BM;
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kRun = 16 / sizeof(T);

  static_assert(kLines % kSimdgroups == 0, "the tile's long side must divide among the simdgroups");
  static_assert(
      kLines % kRun == 0 && kLanes % (kLines / kRun) == 0,
      "the tile's long side must be a power of two, of 16 to 512 bytes");
  static_assert(Shape::BK % kRun == 0, "BK must be a multiple of 16 bytes");
  static_assert(
      kSides == 1 || (kFewRows && Expected::B == Layout::ColumnMajor),
      "a gated product needs few rows, and weights");

  struct Storage {
    float sums[kSimdgroups][kVectors][kLines];
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void
  run(Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const typename Wiring::Work tile = wiring.tile(i);
      View<T> a = tile.a.from(tile.origin.row, 0);
      View<T> b = tile.b[0].from(0, tile.origin.col);
      View<T> up = tile.b[kSides - 1].from(0, tile.origin.col);
      a.rows = tile.rows;
      b.cols = up.cols = tile.cols;

      const bool k_is_contiguous = kFewRows ? b.template is_column_major<Expected::B>()
                                            : !a.template is_column_major<Expected::A>();
      const View<T> operands[2] = {a, b.transposed()};
      const View<T> vectors = operands[kFewRows ? 0 : 1];
      const View<T> matrix = operands[kFewRows ? 1 : 0];
      if (k_is_contiguous) {
        dot_products(wiring, tile, vectors, matrix, up.transposed(), epilogue, worker);
      } else {
        scaled_sums(wiring, tile, vectors, matrix.transposed(), epilogue, storage, worker);
      }
    }
  }

  // Where the matrix is contiguous along K, a simdgroup owns this many of its lines.
  STEELKIT_CONST int kOwned = kLines / kSimdgroups;

  // Adds up the lanes' parts of the simdgroup's results, and writes them.
  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void write_totals(
      const thread float (&sums)[kVectors][kSides * kOwned],
      const thread Work& tile,
      Epilogue epilogue,
      Worker worker) {
    // Lane i keeps total i, so that the epilogue is compiled once and the stores are adjacent.
    static_assert(kVectors * kOwned <= kLanes, "a simdgroup can own at most 32 results");
    float mine[kSides] = {};
    STEELKIT_UNROLL
    for (int i = 0; i < kVectors * kOwned; ++i) {
      STEELKIT_UNROLL
      for (int side = 0; side < kSides; ++side) {
        const float total = metal::simd_sum(sums[i / kOwned][side * kOwned + i % kOwned]);
        mine[side] = worker.lane == i ? total : mine[side];
      }
    }
    const int line = worker.simdgroup * kOwned + worker.lane % kOwned;
    write(tile, epilogue, worker.lane / kOwned, line, mine[0], mine[kSides - 1]);
  }

 private:
  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void
  write(const thread Work& tile, Epilogue epilogue, int vector, int line, float y, float up) {
    const int row = kFewRows ? vector : line;
    const int col = kFewRows ? line : vector;
    if (row < tile.rows && col < tile.cols) {
      tile.out.write(row, col, transform<kSides>(epilogue, y, up, tile.origin.moved(row, col)));
    }
  }

  // The matrix is contiguous along K. A simdgroup's lanes spread along it.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void dot_products(
      const thread Wiring& wiring,
      const thread typename Wiring::Work& tile,
      View<T> vectors,
      View<T> matrix,
      View<T> up, // a gated product's second matrix
      Epilogue epilogue,
      Worker worker) {
    const int first = worker.simdgroup * kOwned;
    const View<T> owned[2] = {matrix.from(first, 0), up.from(first, 0)};
    if (owned[0].rows <= 0) {
      return;
    }

    float sums[kVectors][kSides * kOwned] = {};
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      int rest = span.begin;
      if (vectors.from(0, span.begin).template has_runs<kRun>() &&
          owned[0].from(0, span.begin).template has_runs<kRun>() &&
          owned[kSides - 1].from(0, span.begin).template has_runs<kRun>()) {
        rest = span.end - (span.end - span.begin) % kRun;
        STEELKIT_STREAMING
        for (int k = span.begin + worker.lane * kRun; k < rest; k += kLanes * kRun) {
          add_products<kRun>(sums, vectors, owned, k, span.scale);
        }
      }
      STEELKIT_STREAMING
      for (int k = rest + worker.lane; k < span.end; k += kLanes) {
        add_products<1>(sums, vectors, owned, k, span.scale);
      }
    }
    write_totals(sums, tile, epilogue, worker);
  }

  template <int N>
  static STEELKIT_FUNC void add_products(
      thread float (&sums)[kVectors][kSides * kOwned],
      View<T> vectors,
      const thread View<T> (&owned)[2],
      int k,
      float scale) {
    Run<T, N> lines[kSides * kOwned];
    STEELKIT_UNROLL
    for (int line = 0; line < kSides * kOwned; ++line) {
      lines[line] = owned[line / kOwned].template run_or_zeros<N>(line % kOwned, k);
    }
    STEELKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Run<T, N> x = vectors.template run_or_zeros<N>(v, k);
      STEELKIT_UNROLL
      for (int i = 0; i < kSides * kOwned * N; ++i) {
        sums[v][i / N] += scale * float(x.values[i % N]) * float(lines[i / N].values[i % N]);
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
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      const Span mine = {span.begin + worker.index() / kAcross, span.end, span.scale};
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
      write(tile, epilogue, i / kLines, i % kLines, total, 0);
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
        const float x = span.scale * float(vectors.template run_or_zeros<1>(v, k).values[0]);
        STEELKIT_UNROLL
        for (int i = 0; i < kRun; ++i) {
          sums[v][i] += x * float(run.values[i]);
        }
      }
    }
  }
};

} // namespace steelkit
