// The two products of every attention loop, for one simdgroup's 16 rows and 32 lines:
//
//   scores += kept lines^T          sums += weights lines
//
// Layout: the second takes all 32 lines in one step. Its left input then has the shape of the
// scores, and is taken to have their slots, so that weights stay in the lanes that made them.
// Every thread of the simdgroup must call a product.
// Bounds: lines are read through the caller's functions. store() keeps to its rows and columns.
#pragma once

#include <steelkit/nax/attn/lines.h>

namespace steelkit {
namespace nax {

// The steps of a product that sums over columns, and of one that sums over lines.
STEELKIT_CONST int kDepthStep = 16;
STEELKIT_CONST int kSumStep = 32;

template <typename T>
using Weighing = Atom<T, Layout::RowMajor, Layout::RowMajor, kPieceRows, kPieceLines>;

template <typename T>
using Weights = Fragments<Weighing<T>, Role::Left, kPieceRows, kPieceLines>;

// The rows that a simdgroup keeps, Depth columns at a time. If that is all of them they are read
// once. Otherwise each product reads them again, from the cache.
template <typename T, typename Columns, int Depth, bool Near>
struct Kept {
  static_assert(Depth > 0 && Depth % kDepthStep == 0, "BK must be a multiple of 16");

  STEELKIT_FUNC Kept(DeviceLines<T, Columns, Near> rows) thread : rows(rows) {
    if (kOnce) {
      load(0, Columns::kCount);
    }
  }

  template <typename Lines>
  STEELKIT_FUNC void add_scores(thread Scores<T>& scores, Lines lines) thread {
    lines.each_panel([&](int begin, int end, auto read) {
      if constexpr (kOnce) {
        multiply(scores, 0, begin, end, read);
      } else {
        STEELKIT_ROLLED
        for (int first = begin; first < end; first += Depth) {
          load(first, end);
          multiply(scores, first, first, end, read);
        }
      }
    });
  }

 private:
  using Step = Atom<T, Layout::RowMajor, Layout::ColumnMajor, kPieceRows, kDepthStep>;

  STEELKIT_CONST bool kOnce = Columns::kCount <= Depth;
  STEELKIT_CONST int kSteps = lesser(Columns::kCount, Depth) / kDepthStep;

  DeviceLines<T, Columns, Near> rows;
  Fragments<Step, Role::Left, kPieceRows, kDepthStep> steps[kSteps];

  // Where every range of columns is whole pairs of steps, they are taken in paired() order.
  static STEELKIT_FUNC int dealt(int col) {
    return Columns::kExact && (Columns::kCount | Depth) % 32 == 0 ? paired(col) : col;
  }

  STEELKIT_FUNC void load(int first, int end) thread {
    rows.each_panel([&](int, int, auto read) {
      STEELKIT_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const int col = first + i * kDepthStep;
        if (col < end) {
          steps[i].fill([&](int row, int k) { return read(row, dealt(col + k)); });
        }
      }
    });
  }

  // The registers hold the columns from `first` on, and `read` those from `begin` to `end`.
  template <typename Read>
  STEELKIT_FUNC void
  multiply(thread Scores<T>& scores, int first, int begin, int end, Read read) const thread {
    STEELKIT_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int col = first + i * kDepthStep;
      if (begin <= col && col < end && rows.columns.has(col)) {
        Fragments<Step, Role::Right, kDepthStep, kPieceLines> right;
        right.fill([&](int k, int line) { return read(line, dealt(col + k)); });
        multiply_add<T>(scores, steps[i], right);
      }
    }
  }
};

// A simdgroup's Columns of its rows of a result.
template <typename T, typename Columns>
struct WeightedSums {
  using Piece = Sums<T, kPieceRows, kSumStep>;
  STEELKIT_CONST int kPieces = Columns::kCount / kSumStep;

  Piece pieces[kPieces];

  template <typename Lines>
  STEELKIT_FUNC void add(const thread Weights<T>& weights, Lines lines) thread {
    lines.each_panel([&](int begin, int end, auto read) {
      STEELKIT_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        const int col = i * kSumStep;
        if (begin <= col && col < end && lines.columns.has(col)) {
          Fragments<Weighing<T>, Role::Right, kPieceLines, kSumStep> right;
          right.fill([&](int line, int n) { return read(line, col + n); });
          multiply_add<T>(pieces[i], weights, right);
        }
      }
    });
  }

  STEELKIT_FUNC void scale(PerRow<float> factors) thread {
    Piece::each([&](int slot, GridCell at) {
      STEELKIT_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        pieces[i].values[slot] *= factors.of(at.row);
      }
    });
  }

  // Writes the first `rows` rows. destination(row) is where a whole row starts.
  template <typename U, typename Destination>
  STEELKIT_FUNC void store(Columns columns, int rows, Destination destination) const thread {
    PerRow<device U*> starts;
    each_row<T>([&](int row) { starts.of(row) = destination(row) + columns.first; });
    STEELKIT_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      Piece::each([&](int slot, GridCell at) {
        const int col = i * kSumStep + at.col;
        if (at.row < rows && columns.has(col)) {
          starts.of(at.row)[col] = U(pieces[i].values[slot]);
        }
      });
    }
  }
};

} // namespace nax
} // namespace steelkit
