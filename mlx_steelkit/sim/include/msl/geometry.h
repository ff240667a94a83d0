// <metal_geometric>

namespace metal {

template <typename T, int N, bool P, bool Q>
T dot(__vec<T, N, P> a, __vec<T, N, Q> b) {
  static_assert(__is_same(T, float) || __is_same(T, half), "dot takes float or half vectors");
  T sum = a[0] * b[0];
  for (int i = 1; i < N; i++) sum += a[i] * b[i];
  return sum;
}

template <typename T, bool P, bool Q>
vec<T, 3> cross(__vec<T, 3, P> a, __vec<T, 3, Q> b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

#define __SIM_NORMS                                                                              \
  template <typename V> __element<V> length_squared(V a) { return dot(a, a); }                   \
  template <typename V> __element<V> length(V a) { return sqrt(dot(a, a)); }                     \
  template <typename V> __element<V> distance_squared(V a, V b) { return dot(a - b, a - b); }    \
  template <typename V> __element<V> distance(V a, V b) { return sqrt(dot(a - b, a - b)); }      \
  template <typename V> V normalize(V a) { return a * rsqrt(dot(a, a)); }

__SIM_NORMS
namespace fast { __SIM_NORMS }
namespace precise { __SIM_NORMS }

} // namespace metal
