// Burst: a lane's share of a few adjacent lines, read from device memory into its registers, with
// all the loads in flight at once. Codes stay packed until they are used.
//
// Layout: runs[l][s] is N adjacent columns of the lth line, whatever the source's strides. A line's
// runs start `Apart` columns apart.
// Bounds: a line past the source's last repeats it, and a run past `Dim` repeats the last one.
#pragma once

#include <steelkit/quant/codes.h>

namespace steelkit {
namespace attn {

template <typename Matrix, int Dim, int N, int Lines, int Steps = 1, int Apart = Dim>
struct Burst {
  decltype(Matrix().near(0).template run<N>(0, 0)) runs[Lines][Steps];

  // From (top + line, col) on. Line `top` must exist.
  static STEELKIT_FUNC Burst of(Matrix source, int top, int line, int col) {
    Burst burst = {};
    if (source.is_near()) {
      STEELKIT_UNROLL
      for (int i = 0; i < Lines * Steps; ++i) {
        burst.runs[i / Steps][i % Steps] =
            source.near(top).template run<N>(line + i / Steps, column(col, i % Steps));
      }
    } else {
      burst.gather(source, top + line, col);
    }
    return burst;
  }

 private:
  static STEELKIT_FUNC int column(int col, int step) {
    return (step + 1) * Apart <= Dim ? col + step * Apart : lesser(col + step * Apart, Dim - N);
  }

  // A rolled loop cannot index registers, so each element is shifted in from the right.
  template <typename T>
  STEELKIT_FUNC void gather(View<T> source, int line, int col) thread {
    STEELKIT_ROLLED
    for (int element = 0; element < N; ++element) {
      STEELKIT_UNROLL
      for (int i = 0; i < Lines * Steps; ++i) {
        thread Run<T, N>& run = runs[i / Steps][i % Steps];
        STEELKIT_UNROLL
        for (int j = 1; j < N; ++j) {
          run.values[j - 1] = run.values[j];
        }
        run.values[N - 1] = T(source.element(line + i / Steps, column(col, i % Steps) + element));
      }
    }
  }

  // Likewise, a whole run at a time.
  template <typename Format>
  STEELKIT_FUNC void gather(QuantizedView<Format> source, int line, int col) thread {
    STEELKIT_ROLLED
    for (int next = 0; next < Lines * Steps; ++next) {
      STEELKIT_UNROLL
      for (int i = 1; i < Lines * Steps; ++i) {
        runs[(i - 1) / Steps][(i - 1) % Steps] = runs[i / Steps][i % Steps];
      }
      runs[Lines - 1][Steps - 1] =
          gathered<N>(source, line + next / Steps, column(col, next % Steps));
    }
  }
};

} // namespace attn
} // namespace steelkit
