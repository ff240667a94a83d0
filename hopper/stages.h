// The shared memory of a Hopper threadgroup: a ring of stages, each a block of A and of every B.
#pragma once

#include <steelkit/hopper/loader.h>
#include <steelkit/hopper/store.h>

namespace steelkit::hopper {

// `Cached` leaves the L1 cache 60 KB and not 28, for copies of unaligned rows in flight.
template <typename T, typename Shape, typename Expected, bool Cached>
struct Stages {
  STEELKIT_CONST int kSides = Shape::kSides;
  STEELKIT_CONST int kConsumerWarps = Shape::WM;

  static_assert(Shape::WN == 1 && Shape::WM == 4 * ceil_div(Shape::BM, 64) && Shape::BM <= 128,
                "WM must be 4 warps for each 64 rows of BM, at most 8, and WN must be 1");
  static_assert(is_power_of_two(Shape::BM), "BM must be a power of two");

  STEELKIT_CONST Layout kTransposedB = Expected::B == Layout::Any ? Layout::Any
      : Expected::B == Layout::RowMajor                           ? Layout::ColumnMajor
                                                                  : Layout::RowMajor;
  using LoaderA = StageLoader<T, Shape::BM, Shape::BK, Expected::A>;
  using LoaderB = StageLoader<T, Shape::BN, Shape::BK, kTransposedB, kSides>;

  STEELKIT_CONST int kStageBytes = LoaderA::kBytes + kSides * LoaderB::kBytes;
  STEELKIT_CONST int kRingBytes =
      kTileBytes - Cached * 32 * 1024 - kConsumerWarps * sizeof(Staging<Shape::BN>);
  STEELKIT_CONST int kCount = lesser(16, kRingBytes / kStageBytes);

  static_assert(kCount >= 2, "two stages must fit in shared memory: lower BK");

  using Ring = hopper::Ring<kCount>;

  struct Storage {
    char stages[kCount][kStageBytes];
    alignas(16) char wiring[768];
    typename Ring::Barriers barriers;
    Staging<Shape::BN> staging[kConsumerWarps];
  };

  // Where a side of B starts in a stage. A is at its start.
  static STEELKIT_FUNC int offset_of(int side) {
    return LoaderA::kBytes + side * LoaderB::kSlabBytes;
  }

  // One thread's view of them.
  const LoaderA a;
  const LoaderB b;
  Storage& storage;
  Ring ring;

  template <typename Operands>
  STEELKIT_FUNC Stages(const Operands& product, Storage& storage)
      : a(product.a.first),
        b(product.b[0].first.transposed()),
        storage(storage),
        ring{shared_address(&storage.barriers)} {}

  // Where a span's blocks begin. TMA starts contiguous rows on 16 bytes, so perhaps a little early.
  template <bool Mapped>
  STEELKIT_FUNC int first_step(Span span) const {
    return Mapped && (a.k_major || b.k_major) ? span.begin & ~7 : span.begin;
  }
};

} // namespace steelkit::hopper
