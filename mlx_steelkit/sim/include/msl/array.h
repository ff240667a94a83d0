// <metal_array>

namespace metal {

template <typename T, size_t N>
struct array {
  T __elements[N];

  constexpr size_t size() const { return N; }
  constexpr size_t size() const constant { return N; }

#define __SIM_ARRAY_ACCESS(space)                                       \
  constexpr space T& operator[](size_t i) space { return __elements[i]; } \
  constexpr space T* data() space { return __elements; }

  __SIM_ARRAY_ACCESS(thread)
  __SIM_ARRAY_ACCESS(const thread)
  __SIM_ARRAY_ACCESS(device)
  __SIM_ARRAY_ACCESS(const device)
  __SIM_ARRAY_ACCESS(threadgroup)
  __SIM_ARRAY_ACCESS(const threadgroup)
  __SIM_ARRAY_ACCESS(const constant)
};

} // namespace metal
