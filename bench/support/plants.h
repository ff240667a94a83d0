// The faults that bench/sanitizer.py plants. They are volatile, so that no compiler removes them.
namespace planted {

// One thread reads ever further along an array, until it has left every allocation.
__forceinline__ void read_past(const void* array) {
  if (threadIdx.x == 0 && blockIdx.x == 0 && blockIdx.y == 0) {
    _Pragma("unroll 1") for (long offset = 1; offset < 1l << 40; offset *= 2) {
      [[maybe_unused]] const char value = static_cast<const volatile char*>(array)[offset];
    }
  }
}

// Each warp writes its own number to the same byte of shared memory, with no barrier between them.
__forceinline__ void race(void* shared) {
  if (threadIdx.x % 32 == 0) {
    *static_cast<volatile char*>(shared) = threadIdx.x / 32;
  }
}

} // namespace planted
