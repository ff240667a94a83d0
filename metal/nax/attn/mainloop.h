// The nax layer's "flash" loop. A team of simdgroups owns 16 queries, and for each block of 32 keys
// finds the scores, takes a step of the online softmax, and adds the weighted values, all in
// registers. Dense K and V go from device memory straight into fragments.
//
// Layout: the WN members of a team divide the columns of every operand. They add up their parts of
// the scores in the same order, and so take the same steps. BK columns of Q are held at a time.
// Bounds: reads are those of lines.h, and only the tile's rows are written.
#pragma once

#include <steelkit/kernels/attention.h>
#include <steelkit/nax/attn/products.h>
#include <steelkit/nax/attn/team.h>

namespace steelkit {
namespace nax {

template <typename Wiring>
struct AttentionLoop {
 private:
  using In = typename Wiring::Operands;
  using Shape = typename Wiring::Shape;
  using T = typename In::Element;
  using Parts = Exchange<Scores<T>, Shape>;

  STEELKIT_CONST bool kDivides = Shape::WN > 1;
  STEELKIT_CONST bool kDecodes = !metal::is_same_v<typename In::Keys, attn::Heads<T>> ||
      !metal::is_same_v<typename In::Values, attn::Heads<T>>;

  // K and V take turns in a panel: the widest that fits beside the exchange, and has a use.
  STEELKIT_CONST int kPanelBytes = (32768 - (kDivides ? sizeof(Parts) : 16)) / Shape::WN;
  STEELKIT_CONST int kWidest = sizeof(Panel<T, 128>) <= kPanelBytes ? 128
      : sizeof(Panel<T, 64>) <= kPanelBytes                         ? 64
                                                                    : 32;
  using Room =
      Panel<T, lesser(kWidest, Columns<greater(In::kDim, In::kValueDim), 32, Shape::WN>::kCount)>;

 public:
  STEELKIT_CONST int kThreads = Shape::kThreads;

  struct Storage {
    metal::conditional_t<kDivides, Parts, NoRoom> parts;
    metal::conditional_t<kDecodes, Room, NoRoom> panels[Shape::WN];
  };

  static_assert(!Wiring::kGrouped, "a tile's rows must be queries of one head");
  static_assert(Shape::BN == kPieceLines, "BN must be 32");
  static_assert(sizeof(Storage) <= 32768, "the tile needs over 32 KB: lower WM or WN");

  static STEELKIT_FUNC void run(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    if (is_near(wiring.in.q) && is_near(wiring.in.k) && is_near(wiring.in.v) &&
        (In::kExtraDim == 0 || (is_near(wiring.in.q_extra) && is_near(wiring.in.k_extra)))) {
      run_tiles<true>(wiring, storage, worker);
    } else {
      run_tiles<false>(wiring, storage, worker);
    }
  }

 private:
  using Depth = Columns<In::kDim, kDepthStep, Shape::WN>;
  using ExtraDepth = Columns<In::kExtraDim, kDepthStep, Shape::WN>;
  using Width = Columns<In::kValueDim, kSumStep, Shape::WN>;

  struct Rows {
    PerRow<attn::Place> places;
    PerRow<attn::Softmax> softmax;
    WeightedSums<T, Width> sums;
  };

  template <typename Array>
  static STEELKIT_FUNC bool is_near(const thread Array& array) {
    return attn::head_of(array, 0, 0).is_near();
  }

  template <bool Near>
  static STEELKIT_FUNC void run_tiles(Wiring wiring, threadgroup Storage& storage, Worker worker) {
    for (int i = worker.group; i < wiring.count(); i = worker.next(i)) {
      run_tile<Near>(wiring, wiring.tile(i), storage, Seat<Shape>::of(worker));
    }
  }

  template <bool Near>
  static STEELKIT_FUNC void
  run_tile(Wiring wiring, attn::Rows tile, threadgroup Storage& storage, Seat<Shape> seat) {
    const attn::Place top = wiring.place(tile, seat.top());
    const auto of_queries = [&](attn::Heads<T> array, auto columns) {
      return lines<Near>(attn::head_of(array, tile.batch, tile.head), columns, storage, seat)
          .from(top.query);
    };
    const auto of_keys = [&](auto array, auto columns) {
      return lines<Near>(attn::head_of(array, tile.batch, tile.kv_head), columns, storage, seat);
    };
    Kept<T, Depth, Shape::BK, Near> queries(of_queries(wiring.in.q, Depth::of(seat.member)));
    const auto keys = of_keys(wiring.in.k, Depth::of(seat.member));
    const auto values = of_keys(wiring.in.v, Width::of(seat.member));

    Rows rows = {};
    each_row<T>([&](int row) { rows.places.of(row) = wiring.place(tile, seat.top() + row); });

    const auto blocks = wiring.blocks(tile);
    STEELKIT_ROLLED
    for (int j = blocks.begin; j < blocks.end; ++j) {
      const attn::Block block = blocks.at(j);
      if (!kDivides && !kDecodes) {
        keep_in_step();
        if (seat.top() >= tile.count) {
          continue;
        }
      }
      Scores<T> scores = {};
      queries.add_scores(scores, keys.from(block.first));
      if constexpr (In::kExtraDim > 0) {
        const ExtraDepth columns = ExtraDepth::of(seat.member);
        Kept<T, ExtraDepth, 2 * kDepthStep, Near> extra(of_queries(wiring.in.q_extra, columns));
        extra.add_scores(scores, of_keys(wiring.in.k_extra, columns).from(block.first));
      }
      if constexpr (kDivides) {
        add_up(scores, storage.parts, seat);
      }
      const Weights<T> weights = weigh(scores, wiring, block, rows);
      rows.sums.add(weights, values.from(block.first));
    }
    finish(rows, wiring, tile, seat);
  }

  template <bool Near, typename Slice>
  static STEELKIT_FUNC DeviceLines<T, Slice, Near>
  lines(View<T> matrix, Slice columns, threadgroup Storage&, Seat<Shape>) {
    return {matrix, columns};
  }

  template <bool, typename Format, typename Slice>
  static STEELKIT_FUNC DecodedLines<T, Slice, Format, Room, Shape::WM * kLanes> lines(
      QuantizedView<Format> matrix, Slice columns, threadgroup Storage& storage, Seat<Shape> seat) {
    return {matrix, columns, &storage.panels[seat.member], seat.team * kLanes + seat.lane};
  }

  // From this member's part of the scores to the team's sum.
  static STEELKIT_FUNC void
  add_up(thread Scores<T>& scores, threadgroup Parts& parts, Seat<Shape> seat) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    Parts::put(parts, seat, scores);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    // Two terms commute. With more, every member starts from the first one's.
    if (Shape::WN > 2) {
      scores = Parts::get(parts, seat, 0);
    }
    STEELKIT_UNROLL
    for (int member = 1; member < Shape::WN; ++member) {
      const Scores<T> part = Parts::get(parts, seat, Shape::WN > 2 ? member : 1 - seat.member);
      STEELKIT_UNROLL
      for (int i = 0; i < Scores<T>::kSlots; ++i) {
        scores.values[i] += part.values[i];
      }
    }
  }

  // One step of the online softmax: rescales the sums so far, and returns the block's weights.
  static STEELKIT_FUNC Weights<T>
  weigh(Scores<T> scores, const thread Wiring& wiring, attn::Block block, thread Rows& rows) {
    Scores<T>::each([&](int i, GridCell at) {
      scores.values[i] =
          wiring.score(scores.values[i], rows.places.of(at.row), block.first + at.col);
    });
    if (!block.whole) {
      Scores<T>::each([&](int i, GridCell at) {
        const bool seen = wiring.sees(rows.places.of(at.row), block.first + at.col);
        scores.values[i] = seen ? scores.values[i] : attn::hidden();
      });
    }

    PerRow<float> peaks = row_maxima<T>(scores, attn::kLowest);
    PerRow<float> decays;
    each_row<T>([&](int row) {
      decays.of(row) = rows.softmax.of(row).lift(peaks.of(row), wiring.factor());
    });
    rows.sums.scale(decays);

    Weights<T> weights;
    Scores<T>::each([&](int i, GridCell at) {
      weights.values[i] = T(rows.softmax.of(at.row).admit(scores.values[i], wiring.factor()));
    });
    return weights;
  }

  static STEELKIT_FUNC void
  finish(thread Rows& rows, const thread Wiring& wiring, attn::Rows tile, Seat<Shape> seat) {
    const int count = tile.count - seat.top();
    PerRow<float> totals;
    each_row<T>([&](int row) { totals.of(row) = rows.softmax.of(row).total; });
    totals = row_totals<T>(totals);

    // A row is recorded by the thread that has its first column.
    PerRow<bool> first = {};
    Scores<T>::each([&](int, GridCell at) { first.of(at.row) |= at.col == 0; });

    PerRow<float> factors;
    each_row<T>([&](int row) {
      const attn::Softmax whole = {rows.softmax.of(row).peak, totals.of(row)};
      const bool records = first.of(row) && seat.member == 0 && row < count;
      factors.of(row) = wiring.close(tile, rows.places.of(row), whole, records);
    });
    rows.sums.scale(factors);
    rows.sums.template store<typename Wiring::Result>(Width::of(seat.member), count, [&](int row) {
      return wiring.destination(tile, rows.places.of(row));
    });
  }
};

} // namespace nax
} // namespace steelkit
