// <metal_matrix>: small matrices in one thread, stored as columns.

namespace metal {

template <typename T, int Columns, int Rows = Columns>
struct matrix {
  using __Column = vec<T, Rows>;
  __Column __columns[Columns];

  matrix() = default;

#define __SIM_MATRIX_CONSTRUCTORS(space)                                                       \
  constexpr explicit matrix(T diagonal) space : matrix(__diagonal(diagonal)) {}                \
  template <typename U, enable_if_t<!__is_same(U, T), int> = 0>                                \
  constexpr explicit matrix(matrix<U, Columns, Rows> other) space : matrix(__converted(other)) {} \
  template <typename... Parts, enable_if_t<sizeof...(Parts) == Columns, int> = 0>              \
  constexpr matrix(Parts... columns) space : __columns{columns...} {}                          \
  template <typename... Parts, enable_if_t<sizeof...(Parts) == Columns * Rows, bool> = true>   \
  constexpr matrix(Parts... scalars) space : matrix(__filled(scalars...)) {}

  __SIM_MATRIX_CONSTRUCTORS(thread)
  __SIM_MATRIX_CONSTRUCTORS(constant)

  static constexpr matrix __diagonal(T value) {
    matrix result{};
    for (int i = 0; i < Columns && i < Rows; i++) result.__columns[i][i] = value;
    return result;
  }

  template <typename Other>
  static constexpr matrix __converted(Other other) {
    matrix result{};
    for (int i = 0; i < Columns; i++) result.__columns[i] = __Column(other.__columns[i]);
    return result;
  }

  template <typename... Scalars>
  static constexpr matrix __filled(Scalars... scalars) {
    matrix result{};
    int i = 0;
    ((result.__columns[i / Rows][i % Rows] = __convert<T>(scalars), i++), ...);
    return result;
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

// By cofactors of the first column.
template <typename T, int N>
T determinant(matrix<T, N, N> a) {
  if constexpr (N == 2) {
    return a[0][0] * a[1][1] - a[1][0] * a[0][1];
  } else {
    T sum = 0;
    for (int row = 0; row < N; row++) {
      matrix<T, N - 1> minor;
      for (int i = 0; i < N - 1; i++) {
        for (int j = 0; j < N - 1; j++) minor[i][j] = a[i + 1][j + (j >= row)];
      }
      sum += (row % 2 ? -a[0][row] : a[0][row]) * determinant(minor);
    }
    return sum;
  }
}

#define __SIM_MATRICES(T, C)         \
  using T##C##x2 = matrix<T, C, 2>; \
  using T##C##x3 = matrix<T, C, 3>; \
  using T##C##x4 = matrix<T, C, 4>;

__SIM_MATRICES(half, 2) __SIM_MATRICES(half, 3) __SIM_MATRICES(half, 4)
__SIM_MATRICES(float, 2) __SIM_MATRICES(float, 3) __SIM_MATRICES(float, 4)

} // namespace metal
