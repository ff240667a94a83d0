// Attention's two products, for one simdgroup's 16 rows and 32 keys:
//
//   ResidentTile    S += Q K^T
//   OutputTile      O += P V
//
// The backward loop uses the same two on other operands.
//
// Layout: P V takes all 32 keys in one step. Its left input then has the shape of S, and is assumed
// to have the same slots, so that P stays in the lanes that computed it.
// Every thread of the simdgroup must call a product.
// Bounds: all reads go through a loader. store() keeps to its rows and columns.
#pragma once

#include <steelkit/nax/attn/loader.h>

namespace steelkit {
namespace nax {

// The columns of the head dim that one MMA covers, in Q K^T and in P V.
STEELKIT_CONST int kQKStep = 16;
STEELKIT_CONST int kPVStep = 32;

template <typename T>
using Scores = SumFragment<T>;

template <typename T>
using PVAtom = Atom<T, Layout::RowMajor, Layout::RowMajor, kFragmentRows, kFragmentCols>;

// P or dS, rounded to T, as the left input of a product.
template <typename T>
using ScoreOperand = Fragments<PVAtom<T>, Role::Left, kFragmentRows, kFragmentCols>;

// A simdgroup's rows of Q, with Depth columns in registers at a time. If that is all the columns,
// they are read once. Otherwise each product reads them again, from the cache.
template <typename T, typename Slice, int Depth, bool Near>
struct ResidentTile {
  static_assert(Depth > 0 && Depth % kQKStep == 0, "BK must be a multiple of 16");

  STEELKIT_FUNC ResidentTile(DeviceLoader<T, Slice, Near> rows) thread : rows(rows) {
    if (kOnce) {
      load(0, Slice::kCount);
    }
  }

  // S += Q K^T
  template <typename Loader>
  STEELKIT_FUNC void multiply(thread Scores<T>& scores, Loader block) thread {
    block.each_chunk([&](int begin, int end, auto read) {
      if constexpr (kOnce) {
        multiply_chunk(scores, 0, begin, end, read);
      } else {
        STEELKIT_ROLLED
        for (int first = begin; first < end; first += Depth) {
          load(first, end);
          multiply_chunk(scores, first, first, end, read);
        }
      }
    });
  }

 private:
  using Step = Atom<T, Layout::RowMajor, Layout::ColumnMajor, kFragmentRows, kQKStep>;

  STEELKIT_CONST bool kOnce = Slice::kCount <= Depth;
  STEELKIT_CONST int kSteps = lesser(Slice::kCount, Depth) / kQKStep;

  DeviceLoader<T, Slice, Near> rows;
  Fragments<Step, Role::Left, kFragmentRows, kQKStep> steps[kSteps];

  // Where every range of columns is whole pairs of steps, they are taken in paired() order.
  static STEELKIT_FUNC int permuted(int col) {
    return Slice::kExact && (Slice::kCount | Depth) % 32 == 0 ? paired(col) : col;
  }

  STEELKIT_FUNC void load(int first, int end) thread {
    rows.each_chunk([&](int, int, auto read) {
      STEELKIT_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const int col = first + i * kQKStep;
        if (col < end) {
          steps[i].fill([&](int row, int k) { return read(row, permuted(col + k)); });
        }
      }
    });
  }

  // The registers hold Q's columns from `first` on, and `read` has K's from `begin` to `end`.
  template <typename Read>
  STEELKIT_FUNC void
  multiply_chunk(thread Scores<T>& scores, int first, int begin, int end, Read read) const thread {
    STEELKIT_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int col = first + i * kQKStep;
      if (begin <= col && col < end && rows.slice.has(col)) {
        Fragments<Step, Role::Right, kQKStep, kFragmentCols> right;
        right.fill([&](int k, int key) { return read(key, permuted(col + k)); });
        multiply_add<T>(scores, steps[i], right);
      }
    }
  }
};

// A simdgroup's rows and dim slice of O.
template <typename T, typename Slice>
struct OutputTile {
  using Fragment = Sums<T, kFragmentRows, kPVStep>;
  STEELKIT_CONST int kFragments = Slice::kCount / kPVStep;

  Fragment fragments[kFragments];

  // O += P V
  template <typename Loader>
  STEELKIT_FUNC void multiply_add(const thread ScoreOperand<T>& p, Loader block) thread {
    block.each_chunk([&](int begin, int end, auto read) {
      STEELKIT_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        const int col = i * kPVStep;
        if (begin <= col && col < end && block.slice.has(col)) {
          Fragments<PVAtom<T>, Role::Right, kFragmentCols, kPVStep> right;
          right.fill([&](int key, int n) { return read(key, col + n); });
          nax::multiply_add<T>(fragments[i], p, right);
        }
      }
    });
  }

  STEELKIT_FUNC void scale(RowPair<float> factors) thread {
    Fragment::each([&](int slot, GridCell at) {
      STEELKIT_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        fragments[i].values[slot] *= factors.of(at.row);
      }
    });
  }

  // Writes the first `rows` rows. destination(row) is where a whole row starts.
  template <typename U, typename Destination>
  STEELKIT_FUNC void store(Slice slice, int rows, Destination destination) const thread {
    RowPair<device U*> starts;
    each_row<T>([&](int row) { starts.of(row) = destination(row) + slice.first; });
    STEELKIT_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      Fragment::each([&](int slot, GridCell at) {
        const int col = i * kPVStep + at.col;
        if (at.row < rows && slice.has(col)) {
          starts.of(at.row)[col] = U(fragments[i].values[slot]);
        }
      });
    }
  }
};

} // namespace nax
} // namespace steelkit
