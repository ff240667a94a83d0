// What the steel layer's matrix loops read for one tile: its rows of Q, which stay resident, and
// its heads of K and V.
//
// Layout: as in partition.h. Q is spilled to threadgroup memory if it fits in `FreeBytes`.
// Bounds: the wiring clamps the row, and nothing of K or V is read here.
#pragma once

#include <steelkit/attn/mma.h>

namespace steelkit {
namespace attn {

template <typename Wiring, int FreeBytes>
struct TileInputs {
 private:
  using Shape = typename Wiring::Shape;
  using In = typename Wiring::Operands;
  using T = typename In::Element;
  using Queries = ResidentTile<T, Shape, In::kDim, FreeBytes>;

  template <typename Array>
  using Head = decltype(Wiring().keys(Array(), typename Wiring::Tile()));

 public:
  using Storage = typename Queries::Storage;

  Queries q;
  ResidentTile<T, Shape, In::kExtraWidth> q_extra;
  Head<typename In::Keys> k;
  Head<Heads<T>> k_extra;
  Head<typename In::Values> v;

  // `index` is the thread's index in its threadgroup.
  STEELKIT_FUNC TileInputs(
      const thread Wiring& wiring, typename Wiring::Tile tile, typename Wiring::Row row,
      ThreadCoord<Shape> coord, threadgroup Storage& storage, int index) thread {
    q.load(head_of(wiring.in.q, row.batch, row.head), row.query, coord);
    q.spill(storage, index);
    if (In::kHasExtra) {
      q_extra.load(head_of(wiring.in.q_extra, row.batch, row.head), row.query, coord);
    }
    k = wiring.keys(wiring.in.k, tile);
    k_extra = wiring.keys(wiring.in.k_extra, tile);
    v = wiring.keys(wiring.in.v, tile);
  }
};

} // namespace attn
} // namespace steelkit
