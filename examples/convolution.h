// A 2-d convolution as a wiring. It is a GEMM of patches by filters, and no patch is ever copied.
//
// Layout: x is (images, H, W, C), w is (O, KH, KW, C) and out is (images, OH, OW, O), contiguous.
// A tile's rows are adjacent pixels of one output line, and its columns are filters. K runs over a
// patch in the order (KH, KW, C), so B is w as it lies, and A is an Implicit matrix.
// Bounds: whatever a patch has outside its image is zero.
#include <steelkit/core/tile.h>

namespace convolution {

using namespace steelkit;

struct Sizes {
  int count, height, width, channels;

  static Sizes of(Extents shape) {
    return {
        shape.from_last(3, 1), shape.from_last(2, 1), shape.from_last(1, 1), shape.from_last(0, 1)};
  }
};

// The im2col matrix of one output line: a row for each pixel, which holds that pixel's patch.
template <typename T, int Stride, int Padding>
struct Patches {
  const device T* x;
  Sizes images;
  Sizes filters;
  int top; // the line of the image that the patches start on, which may be padding
  long corner; // where that line would start in x

  View<T> block(int pixel, int k) const thread {
    const int pitch = images.width * images.channels, taps = filters.width * filters.channels;
    const int down = k / taps;
    const int across = (pixel * Stride - Padding) * images.channels + k % taps;
    const int line = top + down;
    if (Padding && (line < 0 || line >= images.height || across < 0 || across >= pitch)) {
      return {};
    }
    // The rest of this line of the patch is contiguous, and the next pixel's is Stride pixels on.
    // That holds for all the pixels whose patches end inside the image.
    const int inside = (images.width + Padding - filters.width + Stride) / Stride;
    const device T* address = x + corner + (down * pitch + across);
    return {address, Stride * images.channels, 1, inside - pixel, taps - k % taps};
  }
};

template <typename T, typename Shape, int Stride, int Padding>
struct Wiring {
  using A = Implicit<T, Patches<T, Stride, Padding>>;
  using Work = Tile<T, T, 0, 1, View<T>, A>;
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
    const int top = line % out_height() * Stride - Padding;
    const long corner = (long(line / out_height()) * images.height + top) * pitch();
    return {
        {{x, images, filters, top, corner}, out_width(), depth()},
        {{w, 1, depth(), depth(), filters.count}},
        {{}, row, col, 0},
        lesser(Shape::BM, out_width() - row),
        lesser(Shape::BN, filters.count - col),
        {0, depth()},
        {out + (long(line) * out_width() + row) * filters.count + col, filters.count}};
  }

  // One span for each line of the filter, since that is as far as a block of A reaches.
  Span span(const thread Work& tile, Span last) const thread {
    return {last.end, lesser(last.end + taps(), tile.depth.end)};
  }

  int taps() const thread { return filters.width * filters.channels; }
  int depth() const thread { return filters.height * taps(); }
  int pitch() const thread { return images.width * images.channels; }
  int out_height() const thread { return outputs(images.height, filters.height); }
  int out_width() const thread { return outputs(images.width, filters.width); }
  int down() const thread { return ceil_div(out_width(), Shape::BM); }
  int across() const thread { return ceil_div(filters.count, Shape::BN); }

  static int outputs(int size, int filter) { return (size + 2 * Padding - filter) / Stride + 1; }
};

} // namespace convolution
