// <metal_simdgroup_matrix>. With lane bits b4..b0, a lane holds two neighbouring elements
// of row 4 b4 + 2 b2 + b1, from column 4 b3 + 2 b0.

namespace __sim {

// What thread_elements() refers to. It can be indexed, or reinterpreted as a vec<T, 2>.
template <typename T>
struct alignas(2 * sizeof(T)) LaneElements {
  T pair[2];
  thread T& operator[](int i) { return pair[i]; }
  const thread T& operator[](int i) const { return pair[i]; }

  Pair as_floats() const {
    if constexpr (__is_same(T, float)) return *reinterpret_cast<const thread Pair*>(this);
    else return Pair{float(pair[0]), float(pair[1])};
  }

  void from_floats(Pair floats) {
    if constexpr (__is_same(T, float)) *reinterpret_cast<thread Pair*>(this) = floats;
    else *this = {T(floats[0]), T(floats[1])};
  }
};

inline u32 matrix_row() { return (__sim_lane() >> 4 << 2) | (__sim_lane() >> 1 & 3); }
inline u32 matrix_column() { return (__sim_lane() >> 1 & 4) | (__sim_lane() << 1 & 2); }

// The offsets of this lane's two elements in memory. All lanes must ask together.
inline ulong2 matrix_offsets(u64 address, u64 stride, ulong2 origin, bool transpose) {
  u64 corner = origin.y * stride + origin.x;
  if (__SIM_CHECKED) {
    __sim_gather(Scope::simd, 0);
    __sim_uniform(address + 65537 * corner + 4294967311 * (2 * stride + transpose));
  }
  u64 down = transpose ? 1 : stride, across = transpose ? stride : 1;
  u64 first = corner + matrix_row() * down + matrix_column() * across;
  return {first, first + across};
}

} // namespace __sim

namespace metal {

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "a simdgroup_matrix is 8x8");
  static_assert(__is_floating_point(T), "a simdgroup_matrix holds half, bfloat or float");
  __sim::LaneElements<T> __elements;

  simdgroup_matrix() = default;

  explicit simdgroup_matrix(T diagonal) {
    uint row = __sim::matrix_row(), column = __sim::matrix_column();
    __elements = {row == column ? diagonal : T(0), row == column + 1 ? diagonal : T(0)};
  }

  thread __sim::LaneElements<T>& thread_elements() { return __elements; }
  const thread __sim::LaneElements<T>& thread_elements() const { return __elements; }
};

using simdgroup_half8x8 = simdgroup_matrix<half, 8, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8, 8>;
using simdgroup_float8x8 = simdgroup_matrix<float, 8, 8>;

template <typename T, int Columns, int Rows = Columns, typename U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> matrix;
  matrix.__elements = {__convert<T>(value), __convert<T>(value)};
  return matrix;
}

#define __SIM_MATRIX_ACCESS(space)                                                              \
  template <typename T>                                                                         \
  void simdgroup_load(thread simdgroup_matrix<T, 8, 8>& matrix, const space T* source,          \
                      ulong stride = 8, ulong2 origin = 0, bool transpose = false) {            \
    ulong2 at = __sim::matrix_offsets(ulong(source), stride, origin, transpose);                \
    matrix.__elements = {source[at.x], source[at.y]};                                           \
  }                                                                                             \
  template <typename T>                                                                         \
  void simdgroup_store(simdgroup_matrix<T, 8, 8> matrix, space T* destination,                  \
                       ulong stride = 8, ulong2 origin = 0, bool transpose = false) {           \
    ulong2 at = __sim::matrix_offsets(ulong(destination), stride, origin, transpose);           \
    destination[at.x] = matrix.__elements[0];                                                   \
    destination[at.y] = matrix.__elements[1];                                                   \
  }

__SIM_MATRIX_ACCESS(device)
__SIM_MATRIX_ACCESS(threadgroup)

template <typename D, typename A, typename B, typename C>
void simdgroup_multiply_accumulate(
    thread simdgroup_matrix<D, 8, 8>& d, simdgroup_matrix<A, 8, 8> a,
    simdgroup_matrix<B, 8, 8> b, simdgroup_matrix<C, 8, 8> c) {
  if constexpr (__is_same(D, float) && __is_same(A, D) && __is_same(B, D) && __is_same(C, D)) {
    // A checked kernel inlines nothing, and would pay for each call of as_floats.
    using Floats = thread __sim::Pair*;
    *Floats(&d) = __sim_mma(*Floats(&a), *Floats(&b), *Floats(&c));
  } else {
    d.__elements.from_floats(
        __sim_mma(a.__elements.as_floats(), b.__elements.as_floats(), c.__elements.as_floats()));
  }
}

template <typename D, typename A, typename B>
void simdgroup_multiply(
    thread simdgroup_matrix<D, 8, 8>& d, simdgroup_matrix<A, 8, 8> a, simdgroup_matrix<B, 8, 8> b) {
  d.__elements.from_floats(
      __sim_mma(a.__elements.as_floats(), b.__elements.as_floats(), __sim::Pair{}));
}

template <typename T>
simdgroup_matrix<T, 8, 8> operator*(simdgroup_matrix<T, 8, 8> a, simdgroup_matrix<T, 8, 8> b) {
  simdgroup_multiply(a, a, b);
  return a;
}

} // namespace metal
