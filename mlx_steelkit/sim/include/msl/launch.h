// What the generated entry point passes to a kernel, and what translated source calls.

namespace __sim {

inline uint3 query(Query what) {
  return {__sim_query(what, 0), __sim_query(what, 1), __sim_query(what, 2)};
}

inline uint groups_of(uint width, uint3 threads) {
  return (threads.x * threads.y * threads.z + width - 1) / width;
}

// One function for each attribute. The dispatch_ sizes ignore partial threadgroups.
inline uint3 grid_origin() { return 0; }
inline uint3 grid_size() { return query(Query::grid_size); }
inline uint3 threads_per_grid() { return grid_size(); }
inline uint3 threads_per_threadgroup() { return query(Query::group_size); }
inline uint3 dispatch_threads_per_threadgroup() { return query(Query::full_group_size); }
inline uint3 threadgroup_position_in_grid() { return query(Query::group_position); }
inline uint thread_index_in_threadgroup() { return __sim_query(Query::thread_index, 0); }
inline uint thread_index_in_simdgroup() { return thread_index_in_threadgroup() % 32; }
inline uint thread_index_in_quadgroup() { return thread_index_in_threadgroup() % 4; }
inline uint simdgroup_index_in_threadgroup() { return thread_index_in_threadgroup() / 32; }
inline uint quadgroup_index_in_threadgroup() { return thread_index_in_threadgroup() / 4; }
inline uint thread_execution_width() { return 32; }
inline uint threads_per_simdgroup() { return 32; }
inline uint simdgroups_per_threadgroup() { return groups_of(32, threads_per_threadgroup()); }
inline uint quadgroups_per_threadgroup() { return groups_of(4, threads_per_threadgroup()); }

inline uint dispatch_simdgroups_per_threadgroup() {
  return groups_of(32, dispatch_threads_per_threadgroup());
}

inline uint dispatch_quadgroups_per_threadgroup() {
  return groups_of(4, dispatch_threads_per_threadgroup());
}

inline uint3 threadgroups_per_grid() {
  uint3 full = dispatch_threads_per_threadgroup(), grid = grid_size();
  return {(grid.x - 1) / full.x + 1, (grid.y - 1) / full.y + 1, (grid.z - 1) / full.z + 1};
}

inline uint3 thread_position_in_threadgroup() {
  uint3 size = threads_per_threadgroup();
  uint index = thread_index_in_threadgroup();
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

inline uint3 thread_position_in_grid() {
  uint3 group = threadgroup_position_in_grid(), full = dispatch_threads_per_threadgroup();
  uint3 within = thread_position_in_threadgroup();
  return {group.x * full.x + within.x, group.y * full.y + within.y, group.z * full.z + within.z};
}

// See compiler/deduction.py.
template <typename T> using plain = typename metal::__plain<T>::type;
template <typename T>
constexpr constant bool is_thread = __is_same(plain<T>, typename metal::__spaceless<T>::type);

// Faults index a threadgroup array by its elements, and a struct by its bytes.
template <typename T, typename Item = __remove_all_extents(T)>
constexpr constant u64 item_size = __is_class(T) ? 1 : sizeof(Item);

// The operand of an explicit cast between half and bfloat, which clang lacks.
template <typename T>
constexpr auto widened(T value) {
  if constexpr (__is_floating_point(T)) return float(value);
  else return value;
}

// What a pointer is moved by. For `+=` and `-=`, clang does not look for a class's conversion.
template <typename T>
constexpr metal::conditional_t<__is_class(T), long, T> offset(T steps) { return steps; }

// A temporary, as an object in thread memory.
template <typename T>
constexpr thread T& in_thread(thread T&& temporary) { return temporary; }

// A branch of a conditional, without the address space that it was read from.
template <typename T, int N, bool Packed>
constexpr metal::__vec<T, N, Packed> by_value(metal::__vec<T, N, Packed> vector) { return vector; }

template <typename T, metal::enable_if_t<__is_arithmetic(T), int> = 0>
constexpr T by_value(T scalar) { return scalar; }

// A copy of an object in constant memory, which no implicit copy constructor can bind.
template <typename T>
T copied(const constant T& object) {
  union Bytes { Bytes() {} metal::__value<T> value; } copy;
  __builtin_memcpy(&copy.value, &object, sizeof(T));
  return copy.value;
}

template <typename T>
constexpr metal::__value<T> copied(const thread T& object) { return object; }

} // namespace __sim
