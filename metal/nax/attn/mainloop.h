// The nax layer's FlashAttention-2 forward loop, on 16 queries for each row group and blocks of 32
// keys. S, P and O stay in registers, and dense K and V go from device memory straight into
// fragments. attn/softmax.h defines the notation.
//
// Layout: as in partition.h. The dim slices add up their parts of S in the same order, so they all
// take the same softmax step. BK columns of Q are in registers at a time.
// Bounds: the loaders clamp the reads, and only the tile's rows are written.
#pragma once

#include <steelkit/kernels/attention.h>
#include <steelkit/nax/attn/mma.h>
#include <steelkit/nax/attn/partition.h>

namespace steelkit {
namespace nax {

template <typename Wiring>
struct AttentionLoop {
 private:
  using In = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename In::Element;
  using Tile = typename Wiring::Tile;
  using Coord = ThreadCoord<Shape>;
  using DimExchange = Exchange<Scores<T>, Shape>;

  STEELKIT_CONST bool kSlicesDim = Shape::WN > 1;
  STEELKIT_CONST bool kDequantizes = !metal::is_same_v<typename In::Keys, attn::Heads<T>> ||
      !metal::is_same_v<typename In::Values, attn::Heads<T>>;

  // Quantized K and V use one SharedTile in turn. It is as wide as a dim slice, if that fits beside
  // the exchange.
  STEELKIT_CONST int kSharedBytes = (32768 - (kSlicesDim ? sizeof(DimExchange) : 16)) / Shape::WN;
  STEELKIT_CONST int kWidest = sizeof(SharedTile<T, 128>) <= kSharedBytes ? 128
      : sizeof(SharedTile<T, 64>) <= kSharedBytes                         ? 64
                                                                          : 32;
  using WidestSlice = DimSlice<greater(In::kDim, In::kValueDim), 32, Shape::WN>;
  STEELKIT_CONST int kSharedWidth = lesser(kWidest, WidestSlice::kCount);
  using Shared = SharedTile<T, kSharedWidth>;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    metal::conditional_t<kSlicesDim, DimExchange, Empty> exchange;
    metal::conditional_t<kDequantizes, Shared, Empty> shared[Shape::WN];
  };

  static_assert(!Wiring::kGrouped, "a tile's rows must be queries of one head");
  static_assert(Shape::BN == kFragmentCols, "BN must be 32");
  static_assert(sizeof(Storage) <= 32768, "the tile needs over 32 KB: lower WM or WN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    if (is_near(wiring.in.q) && is_near(wiring.in.k) && is_near(wiring.in.v) &&
        has_near_pages(wiring) &&
        (!In::kHasExtra || (is_near(wiring.in.q_extra) && is_near(wiring.in.k_extra)))) {
      run_tiles<true>(wiring, storage, worker);
    } else {
      run_tiles<false>(wiring, storage, worker);
    }
  }

 private:
  using QKSlice = DimSlice<In::kDim, kQKStep, Shape::WN>;
  using ExtraSlice = DimSlice<In::kExtraDim, kQKStep, Shape::WN>;
  using VSlice = DimSlice<In::kValueDim, kPVStep, Shape::WN>;

  struct Rows {
    RowPair<typename Wiring::Row> indices;
    RowPair<attn::Softmax> softmax;
    OutputTile<T, VSlice> o;
  };

  template <typename Array>
  static STEELKIT_FUNC bool is_near(const thread Array& array) {
    return attn::head_of(array, 0, 0).is_near();
  }

  static STEELKIT_FUNC bool has_near_pages(const thread Wiring& wiring) {
    if constexpr (Wiring::kPageSize > 0) {
      return attn::has_near_pages(wiring.in.k, wiring.source.pages) &&
          attn::has_near_pages(wiring.in.v, wiring.source.pages);
    }
    return true;
  }

  template <bool Near>
  static STEELKIT_FUNC void run_tiles(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      run_tile<Near>(wiring, wiring.tile(i), storage, Coord::of(worker));
    }
  }

  template <bool Near>
  static STEELKIT_FUNC void
  run_tile(Wiring wiring, Tile tile, threadgroup Storage& storage, Coord coord) {
    const auto top = wiring.indices(tile, coord.top());
    const auto query_loader = [&](attn::Heads<T> array, auto slice) {
      return loader<Near>(attn::head_of(array, tile.batch, tile.head), slice, storage, coord)
          .from(top.query);
    };
    const auto kv_loader = [&](auto array, auto slice) {
      return loader<Near>(wiring.keys(array, tile), slice, storage, coord);
    };
    ResidentTile<T, QKSlice, Shape::BK, Near> q(
        query_loader(wiring.in.q, QKSlice::of(coord.dim_slice)));
    const auto keys = kv_loader(wiring.in.k, QKSlice::of(coord.dim_slice));
    const auto values = kv_loader(wiring.in.v, VSlice::of(coord.dim_slice));

    Rows rows = {};
    each_row<T>([&](int row) { rows.indices.of(row) = wiring.indices(tile, coord.top() + row); });

    const auto blocks = wiring.blocks(tile);
    STEELKIT_ROLLED
    for (int j = blocks.begin; j < blocks.end; ++j) {
      const attn::Block block = blocks.at(j);
      if (!kSlicesDim && !kDequantizes) {
        keep_in_step();
        if (coord.top() >= tile.count) {
          continue;
        }
      }

      // S = Q K^T
      Scores<T> scores = {};
      q.multiply(scores, keys.from(block.first));
      if constexpr (In::kHasExtra) {
        const ExtraSlice slice = ExtraSlice::of(coord.dim_slice);
        ResidentTile<T, ExtraSlice, 2 * kQKStep, Near> q_extra(
            query_loader(wiring.in.q_extra, slice));
        q_extra.multiply(scores, kv_loader(wiring.in.k_extra, slice).from(block.first));
      }
      if constexpr (kSlicesDim) {
        all_reduce(scores, storage.exchange, coord);
      }
      // m' = max(m, rowmax S),  P = exp(S - m'),  l = exp(m - m') l + rowsum P
      const ScoreOperand<T> p = softmax_step(scores, wiring, block, rows);
      // O = exp(m - m') O + P V. The softmax step has already rescaled O.
      rows.o.multiply_add(p, values.from(block.first));
    }
    // O = O / l
    store(rows, wiring, tile, coord);
  }

  template <bool Near, typename Slice>
  static STEELKIT_FUNC DeviceLoader<T, Slice, Near>
  loader(View<T> matrix, Slice slice, threadgroup Storage&, Coord) {
    return {matrix, slice};
  }

  template <bool Near, typename Slice, int PageSize>
  static STEELKIT_FUNC PageLoader<T, Slice, Near, PageSize> loader(
      attn::PagedView<attn::Heads<T>, PageSize> pages, Slice slice, threadgroup Storage&, Coord) {
    return {pages, slice};
  }

  template <bool, typename Source, typename Slice>
  static STEELKIT_FUNC DequantizingLoader<T, Slice, Source, Shared, Shape::WM * kLanes>
  loader(Source stored, Slice slice, threadgroup Storage& storage, Coord coord) {
    return {stored, slice, &storage.shared[coord.dim_slice], coord.row_group * kLanes + coord.lane};
  }

  // Replaces this dim slice's part of S with the sum over all the slices.
  static STEELKIT_FUNC void
  all_reduce(thread Scores<T>& scores, threadgroup DimExchange& exchange, Coord coord) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    DimExchange::put(exchange, coord, scores);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    // A sum of two is the same in either order. With more, every slice starts from slice 0.
    if (Shape::WN > 2) {
      scores = DimExchange::get(exchange, coord, 0);
    }
    STEELKIT_UNROLL
    for (int dim_slice = 1; dim_slice < Shape::WN; ++dim_slice) {
      const int from = Shape::WN > 2 ? dim_slice : 1 - coord.dim_slice;
      const Scores<T> partial = DimExchange::get(exchange, coord, from);
      STEELKIT_UNROLL
      for (int i = 0; i < Scores<T>::kSlots; ++i) {
        scores.values[i] += partial.values[i];
      }
    }
  }

  // One step of the online softmax. It rescales O, and returns P.
  static STEELKIT_FUNC ScoreOperand<T> softmax_step(
      Scores<T> scores, const thread Wiring& wiring, attn::Block block, thread Rows& rows) {
    // S = mask(score_mod(S))
    Scores<T>::each([&](int i, GridCell at) {
      scores.values[i] =
          wiring.score(scores.values[i], rows.indices.of(at.row), block.first + at.col);
    });
    if (!block.is_full) {
      Scores<T>::each([&](int i, GridCell at) {
        const bool seen = wiring.sees(rows.indices.of(at.row), block.first + at.col);
        scores.values[i] = seen ? scores.values[i] : neg_inf();
      });
    }

    // m' = max(m, rowmax S),  l = exp(m - m') l,  O = exp(m - m') O
    RowPair<float> block_max = row_reduce_max<T>(scores, kLowest);
    RowPair<float> rescale;
    each_row<T>([&](int row) {
      rescale.of(row) = rows.softmax.of(row).update_max(block_max.of(row), wiring.softmax_scale());
    });
    rows.o.scale(rescale);

    // P = exp(S - m'),  l += rowsum P
    ScoreOperand<T> p;
    Scores<T>::each([&](int i, GridCell at) {
      p.values[i] =
          T(rows.softmax.of(at.row).accumulate_exp(scores.values[i], wiring.softmax_scale()));
    });
    return p;
  }

  static STEELKIT_FUNC void
  store(thread Rows& rows, const thread Wiring& wiring, Tile tile, Coord coord) {
    const int count = tile.count - coord.top();
    RowPair<float> row_sums;
    each_row<T>([&](int row) { row_sums.of(row) = rows.softmax.of(row).row_sum; });
    row_sums = row_reduce_sum<T>(row_sums);

    // The thread that has a row's first column stores its m and l.
    RowPair<bool> first = {};
    Scores<T>::each([&](int, GridCell at) { first.of(at.row) |= at.col == 0; });

    RowPair<float> factors;
    each_row<T>([&](int row) {
      const attn::Softmax softmax = {rows.softmax.of(row).row_max, row_sums.of(row)};
      const bool is_writer = first.of(row) && coord.dim_slice == 0 && row < count;
      factors.of(row) = wiring.finalize(tile, rows.indices.of(row), softmax, is_writer);
    });
    rows.o.scale(factors);
    rows.o.template store<typename Wiring::Result>(
        VSlice::of(coord.dim_slice), count,
        [&](int row) { return wiring.destination(tile, rows.indices.of(row)); });
  }
};

} // namespace nax
} // namespace steelkit
