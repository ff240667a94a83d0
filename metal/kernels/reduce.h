// Split-K's second launch: result = epilogue(sum over parts of partials), in a fixed order.
//
// Layout: the partials are contiguous (parts, batch, M, N), and the result is one such plane.
// Bounds: threads past the plane's end touch no device memory.
#pragma once

#include <steelkit/core/tensor.h>

namespace steelkit {

// Each threadgroup takes kWidth adjacent results. `Slices` threads share each sum, so that a tiny
// result with many parts still keeps many loads in flight.
template <int Threads, int Slices>
struct Reducer {
  STEELKIT_CONST int kThreads = Threads;
  STEELKIT_CONST int kWidth = Threads / Slices;

  static_assert(Threads % Slices == 0, "Slices must divide Threads");

  struct Storage {
    float sums[Slices][kWidth];
  };

  // `partials` is contiguous (parts, batch axes, M, N), with under 2^31 elements in a plane.
  template <int Axes, typename U, typename Epilogue>
  static STEELKIT_FUNC void run(
      const device float* partials,
      Extents shape,
      device U* result,
      Epilogue epilogue,
      threadgroup Storage& storage,
      Worker worker) {
    const Batch<Axes> batch = Batch<Axes>::of(shape);
    const int parts = shape.from_last(Axes + 2, 1);
    const int m = shape.from_last(1, 1);
    const int n = shape.from_last(0, 1);
    const int plane = batch.count * m * n;

    const int slice = worker.index() / kWidth;
    const int slot = worker.index() % kWidth;
    const int element = worker.group * kWidth + slot;

    float sum = 0;
    if (element < plane) {
      STEELKIT_STREAMING
      for (int part = slice; part < parts; part += Slices) {
        sum += partials[long(part) * plane + element];
      }
    }
    if (Slices > 1) {
      storage.sums[slice][slot] = sum;
      metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    }
    if (slice == 0 && element < plane) {
      STEELKIT_UNROLL
      for (int other = 1; other < Slices; ++other) {
        sum += storage.sums[other][slot];
      }
      const Position<Axes> at = {batch.index(element / n / m), element / n % m, element % n, 0};
      result[element] = U(epilogue.apply(sum, at));
    }
  }
};

} // namespace steelkit
