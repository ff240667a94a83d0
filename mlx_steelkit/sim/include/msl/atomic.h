// <metal_atomic>. Threadgroups run on several host threads, so these are real atomics.

namespace metal {

enum memory_order {
  memory_order_relaxed = 0,  // clang's built-ins use the same number
#if __METAL_VERSION__ >= 320
  memory_order_seq_cst,
#endif
};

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

#define __SIM_FETCH(space, name, Operand)                                                          \
  template <typename T>                                                                            \
  T atomic_fetch_##name##_explicit(volatile space atomic<T>* at, Operand<T> value, memory_order) { \
    return __atomic_fetch_##name(&at->__stored, value, memory_order_relaxed);                      \
  }

#define __SIM_ATOMICS(space, Addend)                                                               \
  template <typename T>                                                                            \
  __word<T> atomic_load_explicit(const volatile space atomic<T>* at, memory_order) {               \
    return as_type<T>(__atomic_load_n((const volatile space __bits<T>*)at, memory_order_relaxed)); \
  }                                                                                                \
  template <typename T>                                                                            \
  void atomic_store_explicit(volatile space atomic<T>* at, __word<T> value, memory_order) {        \
    __atomic_store_n(                                                                              \
        (volatile space __bits<T>*)at, as_type<__bits<T>>(value), memory_order_relaxed);           \
  }                                                                                                \
  template <typename T>                                                                            \
  T atomic_exchange_explicit(volatile space atomic<T>* at, __word<T> value, memory_order) {        \
    return as_type<T>(__atomic_exchange_n(                                                         \
        (volatile space __bits<T>*)at, as_type<__bits<T>>(value), memory_order_relaxed));          \
  }                                                                                                \
  template <typename T>                                                                            \
  bool atomic_compare_exchange_weak_explicit(                                                      \
      volatile space atomic<T>* at, thread __word<T>* expected, __word<T> value,                   \
      memory_order, memory_order) {                                                                \
    return __atomic_compare_exchange_n(                                                            \
        (volatile space __bits<T>*)at, (thread __bits<T>*)expected, as_type<__bits<T>>(value),     \
        false, memory_order_relaxed, memory_order_relaxed);                                        \
  }                                                                                                \
  __SIM_FETCH(space, add, Addend) __SIM_FETCH(space, sub, Addend)                                  \
  __SIM_FETCH(space, min, __word_integer) __SIM_FETCH(space, max, __word_integer)                  \
  __SIM_FETCH(space, and, __word_integer) __SIM_FETCH(space, or, __word_integer)                   \
  __SIM_FETCH(space, xor, __word_integer)

__SIM_ATOMICS(device, __word_number)
__SIM_ATOMICS(threadgroup, __word_integer)

inline void atomic_max_explicit(volatile device atomic_ulong* at, ulong value, memory_order) {
  __atomic_fetch_max(&at->__stored, value, memory_order_relaxed);
}

inline void atomic_min_explicit(volatile device atomic_ulong* at, ulong value, memory_order) {
  __atomic_fetch_min(&at->__stored, value, memory_order_relaxed);
}

} // namespace metal
