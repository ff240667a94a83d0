// Prefetch: a lane reads its part of a few adjacent rows of Q, K or V from device memory into
// registers, with all the loads in flight at once. Quantized values stay packed until their use.
//
// Layout: runs[r][s] is N adjacent columns of the rth row, whatever the source's strides. A row's
// runs start `Apart` columns apart.
// Bounds: a row past the source's last repeats it, and a run past `Dim` repeats the last one.
#pragma once

#include <steelkit/attn/pages.h>
#include <steelkit/quant/codes.h>

namespace steelkit {
namespace attn {

template <typename Source, int Dim, int N, int Rows, int Steps = 1, int Apart = Dim>
struct Prefetch {
  decltype(locate<Rows>(Source(), 0, 0).matrix.near(0).template run<N>(0, 0)) runs[Rows][Steps];

  // Reads from (top + row, col) on. Row `top` must exist.
  static STEELKIT_FUNC Prefetch of(Source source, int top, int row, int col) {
    Prefetch prefetch = {};
    if (source.is_near()) {
      const auto at = locate<Rows, true>(source, top, row);
      STEELKIT_UNROLL
      for (int i = 0; i < Rows * Steps; ++i) {
        prefetch.runs[i / Steps][i % Steps] =
            at.matrix.near(at.top).template run<N>(at.row + i / Steps, column(col, i % Steps));
      }
    } else {
      const auto at = locate<Rows>(source, top, row);
      prefetch.gather(at.matrix, at.top + at.row, col);
    }
    return prefetch;
  }

 private:
  static STEELKIT_FUNC int column(int col, int step) {
    return (step + 1) * Apart <= Dim ? col + step * Apart : lesser(col + step * Apart, Dim - N);
  }

  // A rolled loop cannot index registers, so each element is shifted in from the right.
  template <typename T>
  STEELKIT_FUNC void gather(View<T> source, int row, int col) thread {
    STEELKIT_ROLLED
    for (int element = 0; element < N; ++element) {
      STEELKIT_UNROLL
      for (int i = 0; i < Rows * Steps; ++i) {
        thread Run<T, N>& run = runs[i / Steps][i % Steps];
        STEELKIT_UNROLL
        for (int j = 1; j < N; ++j) {
          run.values[j - 1] = run.values[j];
        }
        run.values[N - 1] = T(source.element(row + i / Steps, column(col, i % Steps) + element));
      }
    }
  }

  // The same for a quantized source, shifting in a whole run at a time.
  template <typename Format>
  STEELKIT_FUNC void gather(QuantizedView<Format> source, int row, int col) thread {
    STEELKIT_ROLLED
    for (int next = 0; next < Rows * Steps; ++next) {
      STEELKIT_UNROLL
      for (int i = 1; i < Rows * Steps; ++i) {
        runs[(i - 1) / Steps][(i - 1) % Steps] = runs[i / Steps][i % Steps];
      }
      runs[Rows - 1][Steps - 1] =
          gathered<N>(source, row + next / Steps, column(col, next % Steps));
    }
  }
};

} // namespace attn
} // namespace steelkit
