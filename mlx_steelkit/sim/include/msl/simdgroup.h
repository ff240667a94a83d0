// Barriers, and the simdgroup and quad functions. Each acts on the active lanes.

namespace __sim {

template <typename T>
constexpr constant bool is_lane_scalar =
    __is_arithmetic(T) && !__is_same(T, bool) && !__is_same(T, bfloat);

// T, unless it is bool or bfloat. A 64-bit integer is let in to be refused by name, or it would
// convert silently to fit the bfloat overloads in MLX's preamble.
template <typename T>
using lane_value = metal::enable_if_t<is_lane_scalar<metal::__element<T>>, T>;

template <typename T>
u32 to_bits(T value) {
  static_assert(sizeof(T) <= 4, "lanes cannot exchange 64-bit integers");
  if constexpr (__is_integral(T)) return u32(value);
  else return as_type<u32>(float(value));
}

template <typename T>
T from_bits(u64 bits) {
  if constexpr (__is_integral(T)) return T(bits);
  else return T(as_type<float>(u32(bits)));
}

template <typename T>
T shuffle(T value, u32 source, bool indexed = false) {
  if constexpr (metal::__is_vector<T>) {
    for (int i = 0; i < metal::__shape<T>::lanes; i++) value[i] = shuffle(value[i], source, indexed);
    return value;
  } else {
    return from_bits<T>(__sim_shuffle(to_bits(value), source, indexed));
  }
}

template <typename T>
T combine(T value, Combine how, Span span) {
  if constexpr (metal::__is_vector<T>) {
    for (int i = 0; i < metal::__shape<T>::lanes; i++) value[i] = combine(value[i], how, span);
    return value;
  } else {
    constexpr Number type = __is_same(T, float) ? Number::f32
        : __is_same(T, half)                    ? Number::f16
        : __is_signed(T)                        ? Number::i32
                                                : Number::u32;
    return from_bits<T>(__sim_combine(to_bits(value), how, type, span));
  }
}

inline u32 uniform(u32 value) {
  if (__SIM_CHECKED) __sim_uniform(value);
  return value;
}

// Lane `lane` of the caller's aligned run of `width` lanes.
inline u32 sibling(u32 lane, u32 width) {
  return lane < width ? __sim_lane() / width * width + lane : 32;
}

// Lanes whose source lies outside their run keep their own value.
template <typename T>
T shift(T value, int delta, u32 width) {
  u32 lane = __sim_lane() % width, source = lane + uniform(delta);
  return shuffle(value, sibling(source < width ? source : lane, width));
}

template <typename T>
T rotate(T value, int delta, u32 width) {
  return shuffle(value, sibling((__sim_lane() + uniform(delta)) % width, width));
}

template <typename T>
T shift_and_fill(T value, T filling, int delta, u32 width) {
  T kept = rotate(value, delta, width), filled = rotate(filling, delta, width);
  return __sim_lane() % width + delta < width ? kept : filled;
}

inline u64 ballot(bool vote, u32 width) {
  return __sim_ballot(vote) >> sibling(0, width) & metal::__low_bits(width);
}

} // namespace __sim

#define __SIM_LANE_FUNCTION(name, parameters, ...) \
  template <typename T> __sim::lane_value<T> name parameters { return __sim::__VA_ARGS__; }

#define __SIM_COMBINE(name, how, span) \
  __SIM_LANE_FUNCTION(name, (T x), combine(x, __sim::Combine::how, __sim::Span::span))

#define __SIM_BITWISE(name, how, span)                                                      \
  template <typename T, typename = metal::enable_if_t<__is_integral(metal::__element<T>)>>  \
  __sim::lane_value<T> name(T x) { return __sim::combine(x, __sim::Combine::how, __sim::Span::span); }

// The functions that simdgroups and quads share, named `prefix`_sum and so on.
#define __SIM_LANE_FUNCTIONS(prefix, span, width)                                                  \
  __SIM_LANE_FUNCTION(prefix##_shuffle, (T x, ushort lane),                                        \
                      shuffle(x, __sim::sibling(lane, width), width > 4))                          \
  __SIM_LANE_FUNCTION(prefix##_broadcast, (T x, ushort lane),                                      \
                      shuffle(x, __sim::sibling(__sim::uniform(lane), width)))                     \
  __SIM_LANE_FUNCTION(prefix##_broadcast_first, (T x),                                             \
                      shuffle(x, __sim::sibling(metal::ctz(__sim::ballot(true, width)), width)))   \
  __SIM_LANE_FUNCTION(prefix##_shuffle_xor, (T x, ushort mask),                                    \
                      shuffle(x, __sim::sibling(__sim_lane() % width ^ mask, width)))              \
  __SIM_LANE_FUNCTION(prefix##_shuffle_down, (T x, ushort delta), shift(x, delta, width))          \
  __SIM_LANE_FUNCTION(prefix##_shuffle_up, (T x, ushort delta), shift(x, -delta, width))           \
  __SIM_LANE_FUNCTION(prefix##_shuffle_rotate_down, (T x, ushort delta), rotate(x, delta, width))  \
  __SIM_LANE_FUNCTION(prefix##_shuffle_rotate_up, (T x, ushort delta), rotate(x, -delta, width))   \
  __SIM_LANE_FUNCTION(prefix##_shuffle_and_fill_down,                                              \
                      (T x, T filling, ushort delta, ushort modulo = width),                       \
                      shift_and_fill(x, filling, delta, modulo))                                   \
  __SIM_LANE_FUNCTION(prefix##_shuffle_and_fill_up,                                                \
                      (T x, T filling, ushort delta, ushort modulo = width),                       \
                      shift_and_fill(x, filling, -delta, modulo))                                  \
  __SIM_COMBINE(prefix##_sum, sum, span) __SIM_COMBINE(prefix##_product, product, span)            \
  __SIM_COMBINE(prefix##_min, min, span) __SIM_COMBINE(prefix##_max, max, span)                    \
  __SIM_BITWISE(prefix##_and, bit_and, span) __SIM_BITWISE(prefix##_or, bit_or, span)              \
  __SIM_BITWISE(prefix##_xor, bit_xor, span)

#define __SIM_PREFIXES(prefix, inclusive, exclusive)                   \
  __SIM_COMBINE(prefix##_prefix_inclusive_sum, sum, inclusive)         \
  __SIM_COMBINE(prefix##_prefix_inclusive_product, product, inclusive) \
  __SIM_COMBINE(prefix##_prefix_exclusive_sum, sum, exclusive)         \
  __SIM_COMBINE(prefix##_prefix_exclusive_product, product, exclusive)

#define __SIM_VOTES(prefix, Bits, width)                                                          \
  class prefix##_vote {                                                                           \
    Bits __bits;                                                                                  \
                                                                                                  \
   public:                                                                                        \
    using vote_t = Bits;                                                                          \
    explicit constexpr prefix##_vote(vote_t bits = 0) : __bits(bits) {}                           \
    explicit constexpr operator vote_t() const { return __bits; }                                 \
    bool all() const { return (__bits & __low_bits(width)) == __low_bits(width); }                \
    bool any() const { return __bits & __low_bits(width); }                                       \
  };                                                                                              \
  inline auto prefix##_ballot(bool x) { return prefix##_vote(__sim::ballot(x, width)); }          \
  inline auto prefix##_active_threads_mask() { return prefix##_ballot(true); }                    \
  inline bool prefix##_any(bool x) { return __sim::ballot(x, width) != 0; }                       \
  inline bool prefix##_all(bool x) { return __sim::ballot(!x, width) == 0; }                      \
  inline bool prefix##_is_first() { return ctz(__sim::ballot(true, width)) == __sim_lane() % width; }

// Apple's built-ins, which MLX's preamble calls for bfloat.
__SIM_LANE_FUNCTIONS(__metal_simd, simd, 32)
__SIM_PREFIXES(__metal_simd, inclusive_prefix, exclusive_prefix)
inline float __metal_simd_xor(float x) { return as_type<float>(__metal_simd_xor(as_type<uint>(x))); }
inline ushort __metal_get_simdgroup_size(ushort) { return 32; }
inline ushort __metal_get_thread_index_in_simdgroup(ushort) { return __sim_lane(); }

namespace metal {

__SIM_LANE_FUNCTIONS(simd, simd, 32)
__SIM_PREFIXES(simd, inclusive_prefix, exclusive_prefix)
__SIM_VOTES(simd, ulong, 32)

__SIM_LANE_FUNCTIONS(quad, quad, 4)
__SIM_PREFIXES(quad, quad_inclusive_prefix, quad_exclusive_prefix)
__SIM_VOTES(quad, ushort, 4)

inline void threadgroup_barrier(mem_flags flags) { __sim_barrier(uint(flags)); }

// With no memory to order, this is only a hint to Apple's compiler.
inline void simdgroup_barrier(mem_flags flags) {
  if (flags != mem_flags::mem_none) __sim_simd_barrier(uint(flags));
}

} // namespace metal
