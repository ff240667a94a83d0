// <metal_atomic>. Threadgroups run on several host threads, so these are real atomics.

namespace metal {

template <typename T>
struct atomic {
  static_assert(__is_same(T, int) || __is_same(T, uint) || __is_same(T, float) ||
                    __is_same(T, bool) || __is_same(T, ulong),
                "atomic<T> takes int, uint, float, bool or ulong");
  T __stored;

  atomic() = default;
  atomic(const atomic&) = delete;
  atomic& operator=(const atomic&) = delete;
};

using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;
using atomic_bool = atomic<bool>;
using atomic_ulong = atomic<ulong>;

// T, where it is one of the types that an operation takes. Arguments convert to it.
template <typename T> using __word = enable_if_t<sizeof(T) <= 4, T>;
template <typename T> using __word_integer = enable_if_t<sizeof(T) == 4 && __is_integral(T), T>;
template <typename T> using __word_number = enable_if_t<sizeof(T) == 4, T>;

// Clang's built-ins move only integers by value.
template <typename T> using __bits = conditional_t<sizeof(T) == 1, uchar, uint>;

#define __SIM_RELAXED(order)                            \
  __attribute__((diagnose_if(order != memory_order_relaxed, \
      "an atomic takes only memory_order_relaxed, or from Metal 4.1 another with mem_flags", "error")))

#define __SIM_FETCH(space, name, Operand)                                                          \
  template <typename T>                                                                            \
  T atomic_fetch_##name##_explicit(volatile space atomic<T>* at, Operand<T> value,               \
                                   memory_order order) __SIM_RELAXED(order) {                      \
    return __atomic_fetch_##name(&at->__stored, value, memory_order_relaxed);                      \
  }

#define __SIM_ATOMICS(space, Addend)                                                               \
  template <typename T>                                                                            \
  __word<T> atomic_load_explicit(const volatile space atomic<T>* at, memory_order order)           \
      __SIM_RELAXED(order) {                                                                       \
    return as_type<T>(__atomic_load_n((const volatile space __bits<T>*)at, memory_order_relaxed)); \
  }                                                                                                \
  template <typename T>                                                                            \
  void atomic_store_explicit(volatile space atomic<T>* at, __word<T> value, memory_order order)    \
      __SIM_RELAXED(order) {                                                                       \
    __atomic_store_n(                                                                              \
        (volatile space __bits<T>*)at, as_type<__bits<T>>(value), memory_order_relaxed);           \
  }                                                                                                \
  template <typename T>                                                                            \
  T atomic_exchange_explicit(volatile space atomic<T>* at, __word<T> value, memory_order order)    \
      __SIM_RELAXED(order) {                                                                       \
    return as_type<T>(__atomic_exchange_n(                                                         \
        (volatile space __bits<T>*)at, as_type<__bits<T>>(value), memory_order_relaxed));          \
  }                                                                                                \
  template <typename T>                                                                            \
  bool atomic_compare_exchange_weak_explicit(                                                      \
      volatile space atomic<T>* at, thread __word<T>* expected, __word<T> value,                   \
      memory_order success, memory_order failure) __SIM_RELAXED(success) __SIM_RELAXED(failure) {  \
    return __atomic_compare_exchange_n(                                                            \
        (volatile space __bits<T>*)at, (thread __bits<T>*)expected, as_type<__bits<T>>(value),     \
        false, memory_order_relaxed, memory_order_relaxed);                                        \
  }                                                                                                \
  __SIM_FETCH(space, add, Addend) __SIM_FETCH(space, sub, Addend)                                  \
  __SIM_FETCH(space, min, __word_integer) __SIM_FETCH(space, max, __word_integer)                  \
  __SIM_FETCH(space, and, __word_integer) __SIM_FETCH(space, or, __word_integer)                   \
  __SIM_FETCH(space, xor, __word_integer)

__SIM_ATOMICS(device, __word_number)
#if __METAL_VERSION__ < 410
__SIM_ATOMICS(threadgroup, __word_integer)
#else
__SIM_ATOMICS(threadgroup, __word_number)

// With mem_flags an atomic takes any order: it is the relaxed one, between two fences.
struct __fenced {
  memory_order order;
  explicit __fenced(memory_order order) : order(order) { __fence(order); }
  ~__fenced() { __fence(order); }
};

template <typename A>
auto atomic_load_explicit(A at, memory_order order, mem_flags) {
  return __fenced(order), atomic_load_explicit(at, memory_order_relaxed);
}

template <typename A, typename Expected, typename T>
bool atomic_compare_exchange_weak_explicit(
    A at, Expected expected, T value, memory_order success, memory_order failure, mem_flags) {
  return __fenced(success), __fenced(failure),
         atomic_compare_exchange_weak_explicit(
             at, expected, value, memory_order_relaxed, memory_order_relaxed);
}

#define __SIM_ORDERED(name)                                                         \
  template <typename A, typename T>                                                 \
  auto atomic_##name##_explicit(A at, T value, memory_order order, mem_flags) {     \
    return __fenced(order), atomic_##name##_explicit(at, value, memory_order_relaxed); \
  }

__SIM_ORDERED(store) __SIM_ORDERED(exchange) __SIM_ORDERED(fetch_add) __SIM_ORDERED(fetch_sub)
__SIM_ORDERED(fetch_min) __SIM_ORDERED(fetch_max) __SIM_ORDERED(fetch_and) __SIM_ORDERED(fetch_or)
__SIM_ORDERED(fetch_xor)
#endif

inline void atomic_max_explicit(volatile device atomic_ulong* at, ulong value, memory_order) {
  __atomic_fetch_max(&at->__stored, value, memory_order_relaxed);
}

inline void atomic_min_explicit(volatile device atomic_ulong* at, ulong value, memory_order) {
  __atomic_fetch_min(&at->__stored, value, memory_order_relaxed);
}

} // namespace metal
