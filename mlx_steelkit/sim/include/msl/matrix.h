// <metal_matrix>: small matrices in one thread, stored as columns.

namespace metal {

template <typename T, int Columns, int Rows = Columns>
struct matrix {
  using __Column = vec<T, Rows>;
  __Column __columns[Columns];

  matrix() = default;

  explicit matrix(T diagonal) {
    for (int i = 0; i < Columns * Rows; i++) {
      __columns[i / Rows][i % Rows] = i / Rows == i % Rows ? diagonal : T(0);
    }
  }

  template <typename... Parts, enable_if_t<sizeof...(Parts) == Columns, int> = 0>
  matrix(Parts... columns) : __columns{columns...} {}

  template <typename... Parts, enable_if_t<sizeof...(Parts) == Columns * Rows, bool> = true>
  matrix(Parts... scalars) {
    int i = 0;
    ((__columns[i / Rows][i % Rows] = T(scalars), i++), ...);
  }

#define __SIM_COLUMN(space) \
  space __Column& operator[](int i) space { return __columns[i]; }

  __SIM_COLUMN(thread) __SIM_COLUMN(device) __SIM_COLUMN(threadgroup)
  __SIM_COLUMN(const thread) __SIM_COLUMN(const device) __SIM_COLUMN(const threadgroup)
  __SIM_COLUMN(const constant)
};

template <typename T, int C, int R, bool P>
vec<T, R> operator*(matrix<T, C, R> a, __vec<T, C, P> v) {
  vec<T, R> sum = a[0] * v[0];
  for (int i = 1; i < C; i++) sum += a[i] * v[i];
  return sum;
}

template <typename T, int C, int R, bool P>
vec<T, C> operator*(__vec<T, R, P> v, matrix<T, C, R> a) {
  vec<T, C> result;
  for (int i = 0; i < C; i++) result[i] = dot(v, a[i]);
  return result;
}

template <typename T, int C, int K, int R>
matrix<T, C, R> operator*(matrix<T, K, R> a, matrix<T, C, K> b) {
  matrix<T, C, R> result;
  for (int i = 0; i < C; i++) result[i] = a * b[i];
  return result;
}

template <typename T, int C, int R>
matrix<T, C, R> operator*(matrix<T, C, R> a, __element<T> scale) {
  for (int i = 0; i < C; i++) a[i] *= scale;
  return a;
}

template <typename T, int C, int R>
matrix<T, C, R> operator*(__element<T> scale, matrix<T, C, R> a) { return a * scale; }

template <typename T, int C, int R>
matrix<T, C, R> operator+(matrix<T, C, R> a, matrix<T, C, R> b) {
  for (int i = 0; i < C; i++) a[i] += b[i];
  return a;
}

template <typename T, int C, int R>
matrix<T, C, R> operator-(matrix<T, C, R> a, matrix<T, C, R> b) { return a + b * T(-1); }

#define __SIM_MATRIX_UPDATE(op)                   \
  template <typename T, int C, int R, typename B> \
  thread matrix<T, C, R>& operator op##=(thread matrix<T, C, R>& a, B b) { return a = a op b; }

__SIM_MATRIX_UPDATE(+) __SIM_MATRIX_UPDATE(-) __SIM_MATRIX_UPDATE(*)

template <typename T, int C, int R>
matrix<T, R, C> transpose(matrix<T, C, R> a) {
  matrix<T, R, C> result;
  for (int i = 0; i < C * R; i++) result[i % R][i / R] = a[i / R][i % R];
  return result;
}

#define __SIM_MATRICES(T, C)         \
  using T##C##x2 = matrix<T, C, 2>; \
  using T##C##x3 = matrix<T, C, 3>; \
  using T##C##x4 = matrix<T, C, 4>;

__SIM_MATRICES(half, 2) __SIM_MATRICES(half, 3) __SIM_MATRICES(half, 4)
__SIM_MATRICES(float, 2) __SIM_MATRICES(float, 3) __SIM_MATRICES(float, 4)

} // namespace metal
