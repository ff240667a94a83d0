// The hopper layer for quantized weights: the same pipeline, with the operands' roles swapped.
//
// Only wgmma's left operand can come from registers, and only its right one can be narrow. So this
// computes the transposed product: each consumer warp decodes 16 columns of B into registers, and
// the tile's BM rows of A are the right operand. Decoded weights never touch memory.
//
// A gated tile may give each warp 8 columns of both sides. With one set of sums it can be twice as
// tall, which halves the decoding.
#pragma once

#include <steelkit/hopper/loader.h>
#include <steelkit/hopper/quant/block.h>
#include <steelkit/gemm/reductions.h>

namespace steelkit::hopper {

// With `UseTma`, A comes by TMA where its strides allow. The codes always come by cp.async.
template <typename T, typename Shape, typename Expected, bool UseTma, typename Format>
struct DecodingLoop {
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kConsumerWarps = Shape::WN;
  STEELKIT_CONST int kThreads = kConsumerWarps * kLanes + kProducerThreads;
  STEELKIT_CONST bool kIsWeight = Expected::B == Layout::ColumnMajor;
  STEELKIT_CONST int kLaneCols = kSides == 2 && kIsWeight && Shape::BN == 8 * Shape::WN ? 1 : 2;
  STEELKIT_CONST int kSets = kSides * kLaneCols / 2; // of sums

  static_assert(
      Shape::WM == 1 && Shape::BN == 8 * kLaneCols * Shape::WN &&
          (Shape::WN == 4 || Shape::WN == 8),
      "with quantized weights WM must be 1, WN 4 or 8, and BN 16 WN, or for a gated product 8 WN");
  static_assert(is_power_of_two(Shape::BM) || Shape::BM == 160,
                "with quantized weights BM must be a power of two, or 160");
  static_assert(Shape::BK >= 128, "with quantized weights BK must be at least 128");

  using LoaderA = StageLoader<T, Shape::BM, Shape::BK, Layout::RowMajor>;
  using Packed = PackedBlock<T, Format, Shape::BN, Shape::BK, kIsWeight>;

  STEELKIT_CONST int kCount = lesser(16, kTileBytes / (LoaderA::kBytes + kSides * sizeof(Packed)));
  static_assert(kCount >= 2, "two stages must fit in shared memory: lower BK");

  using Ring = hopper::Ring<kCount>;

  struct Storage {
    char a[kCount][LoaderA::kBytes];
    Packed b[kCount][kSides];
    alignas(128) TensorMap draft;
    typename Ring::Barriers barriers;
  };

  // With UseTma, `maps` is device scratch of 128 bytes for each threadgroup.
  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void run(
      const Wiring& wiring, Epilogue epilogue, Storage& storage, Worker worker,
      void* maps = nullptr) {
    const bool mapped = UseTma && LoaderA::can_map(wiring.product.a, false);
    const Ring ring = {shared_address(&storage.barriers)};
    if (worker.simdgroup == 0) {
      ring.init(worker.lane, kProducerThreads / kLanes + mapped, kConsumerWarps * kLanes);
    }
    __syncthreads();

    if (worker.simdgroup >= kConsumerWarps) {
      set_registers<kThreads, kProducerRegisters>();
      worker.simdgroup -= kConsumerWarps;
      TensorMap* map = mapped ? static_cast<TensorMap*>(maps) + worker.group : nullptr;
      produce(wiring, storage, ring, worker, map);
    } else {
      set_registers<kThreads, (504 - kProducerRegisters) / 2>();
      consume(wiring, epilogue, storage, ring, worker, mapped);
    }
  }

 private:
  STEELKIT_CONST bool kCrowded = kSets * Shape::BM > 128; // the consumers need more registers
  STEELKIT_CONST int kProducerRegisters = !kCrowded ? 168 : kSides == 2 ? 120 : 104;
  using MMA = WarpgroupMMA<T, Shape::BM>;

  template <typename Wiring>
  static STEELKIT_FUNC void
  produce(const Wiring& wiring, Storage& storage, Ring ring, Worker worker, TensorMap* map) {
    const View<T> first = wiring.product.a.first;
    const LoaderA a(first);
    const bool mapped = UseTma && map;
    if (mapped && worker.simdgroup == 0) {
      a.publish(first, *map, storage.draft, worker.lane);
    }
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      const int shift = mapped ? a.locate(first, tile.a, tile.origin.row) : -1;
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        using Copier = typename Packed::template Copier<kProducerThreads>;
        const int col = tile.origin.col;
        Copier b(stored_from<kIsWeight>(tile.b[0], span.begin, col), worker.index());
        Copier up(stored_from<kIsWeight>(tile.b[kSides - 1], span.begin, col), worker.index());
        for (Span k = span; !k.empty(); k.begin += Shape::BK, ring.advance()) {
          const Barrier full = ring.full(ring.stage);
          const uint stage = shared_address(storage.a[ring.stage]);
          ring.producer_acquire();
          b.copy_next(storage.b[ring.stage][0]);
          if (kSides == 2) {
            up.copy_next(storage.b[ring.stage][kSides - 1]);
          }
          if (shift < 0) {
            a.template copy<true>(tile.a, tile.origin.row, k, stage, worker.index());
          }
          if (mapped && shift < 0) {
            // Beyond the map's reach. The consumers expect TMA, and will not fence.
            wait_for_copies();
            fence_async_proxy();
          }
          if (mapped && worker.index() == 0) {
            shift < 0 ? full.arrive() : a.fetch(*map, shift, tile.origin.row, k.begin, stage, full);
          }
          full.expect_copies();
          __syncwarp();
          if (worker.lane == 0) {
            full.arrive();
          }
        }
      }
    }
    wait_for_copies();
  }

  template <typename Wiring, typename Epilogue>
  static STEELKIT_FUNC void consume(
      const Wiring& wiring, Epilogue epilogue, const Storage& storage, Ring ring, Worker worker,
      bool mapped) {
    const int col = (worker.simdgroup * 8 + worker.lane / 4) * kLaneCols;
    for (int i = worker.group; i < wiring.count(); i += worker.groups) {
      const auto tile = wiring.tile(i);
      MMA mma[kSets];
      for (Span span = wiring.span(tile, {}); !span.empty(); span = wiring.span(tile, span)) {
        STEELKIT_ROLLED
        for (int left = span.end - span.begin; left > 0; left -= Shape::BK, ring.advance()) {
          ring.consumer_wait();
          if (!mapped) {
            fence_async_proxy();
          }
          add_block(mma, storage, ring.stage, col, worker.lane);
          ring.empty(ring.stage).arrive(); // every lane has read codes, so each one releases them
        }
      }
      store(mma, tile, epilogue, col, worker.lane % 4 * 2);
    }
  }

  // One slab's wgmmas run while the next slab is decoded.
  static STEELKIT_FUNC void
  add_block(MMA (&mma)[kSets], const Storage& storage, int stage, int col, int lane) {
    const uint rows = shared_address(storage.a[stage]) / 16 & 0x3FFF;
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BK / kSlabDepth * kSets; ++i) {
      const int k = i / kSets * kSlabDepth;
      MMA& side = mma[i % kSets];
      uint weights[4][4];
      if constexpr (kLaneCols == 1) {
        storage.b[stage][0].decode_along_k(weights, 0, k, col, lane % 4);
        storage.b[stage][1].decode_along_k(weights, 1, k, col, lane % 4);
      } else {
        storage.b[stage][i % kSets].decode(weights, k, col, lane);
      }
      pin(weights);
      side.arrive();
      STEELKIT_UNROLL
      for (int step = 0; step < 4; ++step) {
        side.add(weights[step], Slab<Shape::BM, true>::descriptor(rows, k + 16 * step));
      }
      side.commit();
      side.template wait<1>();
    }
    STEELKIT_UNROLL
    for (MMA& side : mma) {
      side.template wait<0>();
    }
  }

  // Otherwise the compiler sinks the decoding between the wgmmas, and has to serialise them.
  static STEELKIT_FUNC void pin(uint (&weights)[4][4]) {
    STEELKIT_UNROLL
    for (int i = 0; i < 16; ++i) {
      asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
    }
  }

  // A lane has kLaneCols adjacent columns of two rows in every eight.
  template <typename Work, typename Epilogue>
  static STEELKIT_FUNC void
  store(const MMA (&mma)[kSets], const Work& tile, Epilogue epilogue, int col, int top) {
    using U = typename Work::Result;
    const ulong starts = reinterpret_cast<ulong>(tile.out.data) / sizeof(U) | tile.out.row_stride;
    const bool paired = kLaneCols == 2 && (starts | tile.cols) % 2 == 0;
    if (col >= tile.cols) {
      return;
    }
    U* to = tile.out.at(top, col);
    asm volatile("" : "+r"(top)); // or each row's number is hoisted out of the loop, and spills
    STEELKIT_UNROLL
    for (int i = 0; i < Shape::BM / 4; to += (i % 2 ? 7 : 1) * tile.out.row_stride, ++i) {
      const int row = i / 2 * 8 + top + i % 2;
      if constexpr (kLaneCols == 1) {
        asm volatile("" : "+l"(to)); // likewise its offset
      }
      float y[2] = {};
      STEELKIT_UNROLL
      for (int h = 0; h < kLaneCols; ++h) {
        const int sum = i / 2 * 4 + 2 * h + i % 2;
        const auto at =
            tile.origin.moved(lesser(row, tile.rows - 1), lesser(col + h, tile.cols - 1));
        const float last = mma[kSets - 1].sums[kLaneCols == 1 ? sum + 2 : sum];
        y[h] = transform<kSides>(epilogue, mma[0].sums[sum], last, at);
      }
      if (row < tile.rows && paired) {
        if constexpr (sizeof(U) == 2) {
          *reinterpret_cast<uint*>(to) = pack<U>(y[0], y[1]);
        } else {
          *reinterpret_cast<float2*>(to) = make_float2(y[0], y[1]);
        }
      } else if (row < tile.rows) {
        to[0] = U(y[0]);
        if (kLaneCols == 2 && col + 1 < tile.cols) {
          to[1] = U(y[1]);
        }
      }
    }
  }

  // Neighbours trade rows, so that each has four of the warp's 16 columns in one row.
  template <typename Work, typename Transform, typename Reduction>
  static STEELKIT_FUNC void store(
      const MMA (&mma)[kSets], const Work& tile, ReduceRows<Transform, Reduction> epilogue, int col,
      int top) {
    static_assert(kSides == 1, "a gated product takes no reducing epilogue");
    const bool odd = col / 2 % 2;
    top += odd;
    asm volatile("" : "+r"(top)); // as above
    STEELKIT_UNROLL
    for (int eight = 0; eight < Shape::BM / 8; ++eight) {
      RowPart<16, ShuffledLanes<8, 16>, Work::kAxes> row;
      STEELKIT_UNROLL
      for (int h = 0; h < 2; ++h) {
        const float first = mma[0].sums[4 * eight + 2 * h];
        const float second = mma[0].sums[4 * eight + 2 * h + 1];
        const float traded = metal::simd_shuffle_xor(odd ? first : second, 4);
        row.values[h] = odd ? traded : first;
        row.values[2 + h] = odd ? second : traded;
        row.offsets[h] = (col & 12) + h;
        row.offsets[2 + h] = (col & 12) + 2 + h;
      }
      reduce_row<Aligned<false, false, false>>(
          epilogue, row, tile.origin, tile.rows, tile.cols, {8 * eight + top, col & ~15});
    }
  }
};

} // namespace steelkit::hopper
