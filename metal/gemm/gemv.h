// The matrix-vector main loop, for tiles with a few rows or a few columns, on Metal and on CUDA.
//
// The tile's short side is the "vectors", its long side the "matrix"; both are seen as lines along
// K. The matrix is read once, straight into registers, in runs along whichever axis is contiguous.
//
// Layout: any strides.
// Bounds: nothing outside a tile's views is read, and only its rows and cols are written.
#pragma once

#include <steelkit/core/tile.h>
#include <steelkit/gemm/prologues.h>
#include <steelkit/gemm/transforms.h>

namespace steelkit {

// The sum over the simdgroup of parts[lane % N]. At each step a lane keeps half of its parts and
// trades the rest, so N sums cost little more than N / 3 calls of simd_sum.
template <int N>
STEELKIT_FUNC float reduce_scatter(thread float (&parts)[N], int lane) {
  STEELKIT_UNROLL
  for (int width = N / 2; width > 0; width /= 2) {
    const bool upper = lane & width;
    STEELKIT_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      if (i < width) {
        const float low = parts[i], high = parts[i + width];
        const float kept = upper ? high : low, traded = upper ? low : high;
        parts[i] = kept + metal::simd_shuffle_xor(traded, ushort(width));
      }
    }
  }
  STEELKIT_UNROLL
  for (int distance = N; distance < kLanes; distance *= 2) {
    parts[0] += metal::simd_shuffle_xor(parts[0], ushort(distance));
  }
  return parts[0];
}

template <typename T, typename Shape, typename Expected, typename Prologue = NoPrologue>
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
      (kSides == 1 && !HasPrologue<Prologue>::kValue) ||
          (kFewRows && Expected::B == Layout::ColumnMajor),
      "a gated product or a prologue needs few rows, and weights");

  using Totals = RowTotals<Prologue, kVectors>;

  struct Storage {
    float sums[kSimdgroups][kVectors][kLines];
  };

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      Wiring wiring, Epilogue epilogue, threadgroup Storage& storage, Worker worker,
      Prologue prologue = {}) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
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
        dot_products(wiring, tile, vectors, matrix, up.transposed(), prologue, epilogue, worker);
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
      const thread Totals& totals,
      const thread Work& tile,
      Epilogue epilogue,
      Worker worker) {
    // Lane i gets total i, so that the epilogue is compiled once and the stores are adjacent.
    constexpr int kResults = kVectors * kOwned;
    static_assert(kResults <= kLanes, "a simdgroup can own at most 32 results");
    constexpr int kParts = power_of_two_from(kResults);
    const float factor = totals.factor(worker.lane / kOwned, tile.a.cols);
    float mine[kSides];
    STEELKIT_UNROLL
    for (int side = 0; side < kSides; ++side) {
      float parts[kParts] = {};
      STEELKIT_UNROLL
      for (int i = 0; i < kResults; ++i) {
        parts[i] = sums[i / kOwned][side * kOwned + i % kOwned];
      }
      mine[side] = factor * reduce_scatter<kParts>(parts, worker.lane);
    }
    const int line = worker.simdgroup * kOwned + worker.lane % kOwned;
    write(tile, epilogue, worker.lane / kOwned, line, mine[0], mine[kSides - 1]);
  }

  // For any strides, and for what no whole run covers: the lane's every 32nd step of `span`.
  template <typename Matrix>
  static STEELKIT_FUNC void add_elements(
      thread float (&sums)[kVectors][kSides * kOwned],
      thread Totals& totals,
      View<T> vectors,
      Matrix matrix,
      Matrix up,
      int first,
      Span span) {
    STEELKIT_ROLLED
    for (int k = span.begin; k < span.end; k += kLanes) {
      if constexpr (HasPrologue<Prologue>::kValue) {
        STEELKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          totals.add(v, vectors.element(v, k));
        }
      }
      STEELKIT_UNROLL
      for (int line = 0; line < kSides * kOwned; ++line) {
        const float w = (line < kOwned ? matrix : up).element(first + line % kOwned, k);
        STEELKIT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[v][line] += span.scale * totals.applied(vectors.element(v, k), k) * w;
        }
      }
    }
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
      Prologue prologue,
      Epilogue epilogue,
      Worker worker) {
    const int first = worker.simdgroup * kOwned;
    if (first >= matrix.rows) {
      return;
    }
    const bool is_near = vectors.is_near() && matrix.is_near() && up.is_near();
    const NearView<T> owned[2] = {matrix.near(first), up.near(first)};

    float sums[kVectors][kSides * kOwned] = {};
    Totals totals = {prologue, {}};
    for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
      int rest = span.begin;
      if (is_near && vectors.from(0, rest).template has_runs<kShare>() &&
          matrix.from(0, rest).template has_runs<kShare>() &&
          up.from(0, rest).template has_runs<kShare>()) {
        rest = span.end - uint(span.end - span.begin) % kShare;
        STEELKIT_STREAMING
        for (int k = span.begin + worker.lane * kShare; k < rest; k += kLanes * kShare) {
          add_runs(sums, totals, vectors.near(0), owned, k, span.scale);
        }
      }
      const Span own = {rest + worker.lane, span.end, span.scale};
      add_elements(sums, totals, vectors, matrix, up, first, own);
    }
    write_totals(sums, totals, tile, epilogue, worker);
  }

  // A lane's share of a line, in a step of BK.
  STEELKIT_CONST int kShare = Shape::BK * sizeof(T) > kLanes * 16 ? 2 * kRun : kRun;

  static STEELKIT_FUNC void add_runs(
      thread float (&sums)[kVectors][kSides * kOwned],
      thread Totals& totals,
      NearView<T> vectors,
      const thread NearView<T> (&owned)[2],
      int k,
      float scale) {
    Run<T, kShare> lines[kSides * kOwned];
    STEELKIT_UNROLL
    for (int line = 0; line < kSides * kOwned; ++line) {
      lines[line] = owned[line / kOwned].template run<kShare>(line % kOwned, k);
    }
    STEELKIT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Run<T, kShare> x = vectors.template run<kShare>(v, k);
      const auto applied = totals.take(v, x, k);
      STEELKIT_UNROLL
      for (int i = 0; i < kSides * kOwned * kShare; ++i) {
        // Read through a copy, CUDA's compiler schedules the plain loop differently.
        const float a = HasPrologue<Prologue>::kValue ? applied.at(i % kShare) : x.at(i % kShare);
        sums[v][i / kShare] += scale * a * lines[i / kShare].at(i % kShare);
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
        const float x = span.scale * vectors.element(v, k);
        STEELKIT_UNROLL
        for (int i = 0; i < kRun; ++i) {
          sums[v][i] += x * float(run.values[i]);
        }
      }
    }
  }
};

} // namespace steelkit
