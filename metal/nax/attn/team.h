// Teams. A tile's WM teams each own 16 rows. Where one simdgroup's registers cannot hold those
// rows' sums, a team has WN members, which divide the columns and pass pieces to each other.
//
// Layout: a piece goes slot for slot to the same lane of another simdgroup, so its own layout does
// not matter. Adjacent lanes write adjacent vectors. Barriers are the caller's.
// Bounds: only the caller's threadgroup storage is touched.
#pragma once

#include <steelkit/nax/attn/rows.h>
#include <steelkit/nax/blocks.h>

namespace steelkit {
namespace nax {

template <typename Shape>
struct Seat {
  static_assert(Shape::BM == kPieceRows * Shape::WM, "BM must be 16 * WM");

  int team;
  int member;
  int lane;

  static STEELKIT_FUNC Seat of(Worker worker) {
    const uint simdgroup = worker.simdgroup;
    return {int(simdgroup / Shape::WN), int(simdgroup % Shape::WN), worker.lane};
  }

  // The team's first row in its tile.
  STEELKIT_FUNC int top() const thread { return team * kPieceRows; }
};

// Room for one piece from each simdgroup.
template <typename Piece, typename Shape>
struct alignas(16) Exchange {
  using Element = typename Piece::Element;
  STEELKIT_CONST int kRun = 16 / sizeof(Element);
  STEELKIT_CONST int kRuns = Piece::kSlots / kRun;

  Run<Element, kRun> runs[Shape::WM][Shape::WN][kRuns][kLanes];

  static STEELKIT_FUNC void
  put(threadgroup Exchange& room, Seat<Shape> seat, const thread Piece& piece) {
    STEELKIT_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      Run<Element, kRun> run;
      STEELKIT_UNROLL
      for (int j = 0; j < kRun; ++j) {
        run.values[j] = piece.values[i * kRun + j];
      }
      room.runs[seat.team][seat.member][i][seat.lane] = run;
    }
  }

  // What `member` of the same team put.
  static STEELKIT_FUNC Piece get(const threadgroup Exchange& room, Seat<Shape> seat, int member) {
    Piece piece;
    STEELKIT_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const Run<Element, kRun> run = room.runs[seat.team][member][i][seat.lane];
      STEELKIT_UNROLL
      for (int j = 0; j < kRun; ++j) {
        piece.values[i * kRun + j] = run.values[j];
      }
    }
    return piece;
  }
};

// Takes the place of threadgroup memory that a kernel has no use for.
struct NoRoom {};

} // namespace nax
} // namespace steelkit
