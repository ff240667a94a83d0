// A 2-d convolution as a wiring. It is a GEMM of patches by filters, and no patch is ever copied.
//
// Layout: x is (images, H, W, C), w is (O, KH, KW, C) and out is (images, OH, OW, O), contiguous.
// A tile's rows are adjacent pixels of one output line, so its A is a View of x whose rows overlap.
// K counts elements of x from a patch's corner, and each line of the filter is one span of it:
//
//   k:   0 ... KW C          W C ... W C + KW C          2 W C ...
//        filter line 0       filter line 1               filter line 2
//
// Bounds: every patch lies inside x. Any padding is already part of it.
#include <steelkit/core/tile.h>

namespace convolution {

using namespace steelkit;

// B is the filters, which lack the gaps between spans.
template <typename T>
struct Filters {
  View<T> packed; // (KH KW C, O)
  int taps; // KW C
  int pitch; // W C

  View<T> from(int k, int col) const thread {
    return packed.from(k / pitch * taps + k % pitch, col);
  }
};

// SteelLoop reads a B through the first of these functions, and nax::FragmentLoop the other two.
template <bool IsWeight, typename T>
View<T> stored_from(Filters<T> b, int k, int col) {
  return b.from(k, col).transposed_if(IsWeight);
}

template <Layout, typename T>
View<T> lines_of(Filters<T> b) {
  return b.packed.transposed();
}

template <typename T>
View<T> window(Filters<T> b, int k, int col, int depth, int cols) {
  return {b.from(k, col).data, b.packed.row_stride, b.packed.col_stride, depth, cols};
}

struct Sizes {
  int count, height, width, channels;

  static Sizes of(Extents shape) {
    return {
        shape.from_last(3, 1), shape.from_last(2, 1), shape.from_last(1, 1), shape.from_last(0, 1)};
  }
};

template <typename T, typename Shape, int Stride>
struct Wiring {
  using Work = Tile<T, T, 0, 1, Filters<T>>;
  STEELKIT_CONST bool kScaled = false;

  const device T* x;
  const device T* w;
  device T* out;
  Sizes images;
  Sizes filters;

  int count() const thread {
    return images.count * out_height() * down() * across();
  }

  Work tile(int index) const thread {
    const int col = index % across() * Shape::BN;
    const int row = index / across() % down() * Shape::BM;
    const int line = index / across() / down(); // of all the images' output lines
    const long top = long(line / out_height()) * images.height + line % out_height() * Stride;
    const int reach = (filters.height - 1) * pitch() + taps();
    const int size = filters.height * taps();
    return {
        {x + top * pitch(), Stride * images.channels, 1, out_width(), reach},
        {{{w, 1, size, size, filters.count}, taps(), pitch()}},
        {{}, row, col, 0},
        lesser(Shape::BM, out_width() - row),
        lesser(Shape::BN, filters.count - col),
        {0, reach},
        {out + (long(line) * out_width() + row) * filters.count + col, filters.count}};
  }

  Span span(const thread Work& tile, Span last) const thread {
    const int begin = ceil_div(last.end, pitch()) * pitch();
    return {begin, lesser(begin + taps(), tile.depth.end)};
  }

  int taps() const thread { return filters.width * filters.channels; }
  int pitch() const thread { return images.width * images.channels; }
  int out_height() const thread { return (images.height - filters.height) / Stride + 1; }
  int out_width() const thread { return (images.width - filters.width) / Stride + 1; }
  int down() const thread { return ceil_div(out_width(), Shape::BM); }
  int across() const thread { return ceil_div(filters.count, Shape::BN); }
};

} // namespace convolution
