// An array of any rank, indexed one axis at a time: x[i][j].at(k) is element (i, j, k).
//
// Layout: any strides, as MLX passes them.
// Bounds: indices are not checked.
#pragma once

#include <steelkit/core/platform.h>

namespace steelkit {

template <typename T>
struct Strided {
  const device T* data;
  const constant int64_t* strides;

  STEELKIT_FUNC Strided operator[](int i) const thread {
    return {data + i * strides[0], strides + 1};
  }

  // The same axis, from its element i on.
  STEELKIT_FUNC Strided from(int i) const thread {
    return {data + i * strides[0], strides};
  }

  STEELKIT_FUNC T at(int i) const thread {
    return data[i * strides[0]];
  }
};

} // namespace steelkit
