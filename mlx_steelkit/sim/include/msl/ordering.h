// Memory orders, scopes and fences. The race check follows only barriers.

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

enum memory_order {
  memory_order_relaxed = 0,  // clang's built-ins use the same number
#if __METAL_VERSION__ >= 410
  memory_order_acquire,
  memory_order_release,
  memory_order_acq_rel,
#endif
#if __METAL_VERSION__ >= 320
  memory_order_seq_cst,
#endif
};

// The host's strongest fence stands for every order but the relaxed one.
inline void __fence(memory_order order) {
  if (order != memory_order_relaxed) __sync_synchronize();
}

#if __METAL_VERSION__ >= 320
enum thread_scope {
  thread_scope_thread,
  thread_scope_simdgroup,
  thread_scope_threadgroup,
  thread_scope_device,
};

inline void atomic_thread_fence(mem_flags, memory_order order, thread_scope = thread_scope_device) {
  __fence(order);
}
#endif

#if __METAL_VERSION__ >= 410
#define __SIM_ORDERED_BARRIER(name)                                   \
  void name(mem_flags, memory_order, thread_scope = thread_scope_device) \
      __attribute__((unavailable("the simulator lacks barriers that take a memory order")));

__SIM_ORDERED_BARRIER(threadgroup_barrier)
__SIM_ORDERED_BARRIER(simdgroup_barrier)
#endif

} // namespace metal
