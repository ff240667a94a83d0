// What epilogues read. An operand has get(at): its element for a position of the result. A Tensor
// is the general one, and these spare it work.
//
// Layout: any strides, in elements.
// Bounds: none are checked. An operand must cover the result, or be broadcast to it.
#pragma once

#include <steelkit/core/tensor.h>

namespace steelkit {

// One value for the whole result.
template <typename T>
struct Uniform {
  const device T* data;

  template <int Axes>
  STEELKIT_FUNC T get(Position<Axes>) const thread {
    return *data;
  }
};

// One value for each column, such as a bias. With at() it is also a flat table.
template <typename T>
struct PerColumn {
  const device T* data;
  long stride;

  // Unsigned, which spares the 64-bit product a third of its instructions.
  STEELKIT_FUNC T at(uint index) const thread {
    return data[index * stride];
  }

  template <int Axes>
  STEELKIT_FUNC T get(Position<Axes> position) const thread {
    return at(position.col);
  }
};

// One value for each row of each matrix.
template <typename T, int Axes>
struct PerRow {
  Tensor<T, Axes> values;

  STEELKIT_FUNC T get(Position<Axes> at) const thread {
    return values.get(at.placed(at.row, 0));
  }

  STEELKIT_FUNC bool stacks(Batch<Axes> batch) const thread {
    return values.stacks(batch);
  }
};

// One value for each column of each B that a gather can choose.
template <typename T>
struct PerExpert {
  View<T> values;

  template <int Axes>
  STEELKIT_FUNC T get(Position<Axes> at) const thread {
    return PerColumn<T>{values.at(greater(at.choice, 0), 0), values.col_stride}.get(at);
  }
};

} // namespace steelkit
