// A product whose A and B are both Implicit. One element of each is padding, and blocks stop there.
#include <steelkit/kernels/fused.h>

namespace holes {

using namespace steelkit;

template <typename T>
struct Holed {
  View<T> all;
  GridCell hole;
  bool cuts_rows; // a block that would hold the hole loses rows, or else columns

  View<T> block(int row, int col) const thread {
    if (row < 0 || row >= all.rows || col < 0 || col >= all.cols) {
      return {all.data + int(all.data[-1])}; // a fault in the simulator
    }
    View<T> rest = all.from(row, col);
    if (row == hole.row && col == hole.col) {
      return {nullptr, rest.row_stride, rest.col_stride, rest.rows, rest.cols};
    }
    if (row <= hole.row && col <= hole.col) {
      (cuts_rows ? rest.rows : rest.cols) = cuts_rows ? hole.row - row : hole.col - col;
    }
    return rest;
  }
};

// K is two spans with a gap between them. With `Scaled` the second counts double.
template <typename T, typename Shape, bool Scaled>
struct Wiring {
  using Matrix = Implicit<T, Holed<T>>;
  using Work = Tile<T, T, 0, 1, Matrix, Matrix>;
  STEELKIT_CONST bool kScaled = Scaled;

  Fused<Product<T, 0>, T, Shape, 4> plain;
  bool cuts_rows;

  static Wiring of(View<T> a, View<T> b, device T* out, bool cuts_rows) {
    return {{{{{1}, 1}, {a, {}}, {{b, {}}}}, out}, cuts_rows};
  }

  int count() const thread { return plain.count(); }

  Work tile(int index) const thread {
    const auto found = plain.tile(index);
    const View<T> a = found.a, b = found.b[0];
    return {
        {{a, {64, 144}, cuts_rows}, a.rows, a.cols},
        {{{b, {127, 63}, cuts_rows}, b.rows, b.cols}},
        found.origin,
        found.rows,
        found.cols,
        found.depth,
        found.out};
  }

  Span span(const thread Work& tile, Span last) const thread {
    if (last.end == 0) {
      return {0, 139};
    }
    return {last.end + 5, tile.depth.end, Scaled ? 2.0f : 1.0f};
  }
};

} // namespace holes
