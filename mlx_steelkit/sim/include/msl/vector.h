// Vector and packed vector types. They are structs, since clang's own vectors have no
// constructors. The compiler turns a swizzle such as v.zy into v.__read<2, 1>().

namespace metal {

template <typename T, int N> struct __lanes { T x, __rest[N - 1]; };
template <typename T> struct __lanes<T, 2> { T x, y; };
template <typename T> struct __lanes<T, 3> { T x, y, z; };
template <typename T> struct __lanes<T, 4> { T x, y, z, w; };

template <typename T, int N, bool Packed> struct __vec;
template <typename T, int N> using vec = __vec<T, N, false>;
template <typename T, int N> using packed_vec = __vec<T, N, true>;

// How many lanes a type fills in a constructor, and of what.
template <typename T> struct __shape {
  static constexpr constant int lanes = 1;
  using element = T;
};
template <typename T, int N, bool Packed> struct __shape<__vec<T, N, Packed>> {
  static constexpr constant int lanes = N;
  using element = T;
};
template <typename T> constexpr constant bool __is_vector = __shape<T>::lanes > 1;
template <typename T> using __element = typename __shape<T>::element;

// An explicit conversion. Clang has none between half and bfloat.
template <typename To, typename From>
constexpr To __convert(From value) {
  if constexpr (__is_floating_point(From)) return To(float(value));
  else return To(value);
}

// Whether a scalar converts implicitly to a vector of T.
template <typename From, typename T>
constexpr constant bool __splats = !__is_vector<From> && is_convertible_v<From, T>;

template <typename Vector, int... Lanes> struct __swizzle;

template <typename T, int N, bool Packed>
struct alignas(sizeof(T) * (Packed ? 1 : N == 3 ? 4 : N)) __vec : __lanes<T, N> {
  __vec() = default;

#define __SIM_CONSTRUCTORS(space)                                                               \
  template <typename U, enable_if_t<__splats<U, T>, int> = 0>                                   \
  constexpr __vec(U all) space : __lanes<T, N>(__splat(T(all))) {}                           \
  template <typename U, enable_if_t<__is_arithmetic(U) && !__splats<U, T>, bool> = true>        \
  constexpr explicit __vec(U all) space : __lanes<T, N>(__splat(__convert<T>(all))) {}       \
  template <bool P, enable_if_t<P != Packed, int> = 0>                                          \
  constexpr __vec(__vec<T, N, P> same) space : __lanes<T, N>(__join(same)) {}             \
  template <typename U, bool P, enable_if_t<!__is_same(U, T), int> = 0>                         \
  constexpr explicit __vec(__vec<U, N, P> other) space : __lanes<T, N>(__join(other)) {}  \
  template <typename... Parts,                                                                  \
            enable_if_t<(sizeof...(Parts) > 1) && (__shape<Parts>::lanes + ... + 0) == N, int> = 0> \
  constexpr __vec(Parts... parts) space : __lanes<T, N>(__join(parts...)) {}

  __SIM_CONSTRUCTORS(thread)
  __SIM_CONSTRUCTORS(constant)

  // A template, so that the type stays trivially copyable.
  template <typename = void>
  constexpr __vec(const constant __vec& source) : __lanes<T, N>() {
    if (__builtin_is_constant_evaluated()) {
      for (int i = 0; i < N; i++) (*this)[i] = source[i];
    } else {
      __builtin_memcpy(this, &source, sizeof(source));
    }
  }

#define __SIM_SUBSCRIPT(space)                                          \
  constexpr space T& operator[](int i) space {                          \
    if (__builtin_is_constant_evaluated()) return __pick<space T>(*this, i); \
    __SIM_REQUIRE(uint(i) < N, "vector subscript out of range");        \
    return (&this->x)[i];                                               \
  }

  __SIM_SUBSCRIPT(thread)
  __SIM_SUBSCRIPT(const thread)
  __SIM_SUBSCRIPT(device)
  __SIM_SUBSCRIPT(const device)
  __SIM_SUBSCRIPT(threadgroup)
  __SIM_SUBSCRIPT(const threadgroup)
  __SIM_SUBSCRIPT(const constant)

  template <int... Lanes> constexpr auto __read() const { return __select<Lanes...>(*this); }
  template <int... Lanes> constexpr auto __read() const constant { return __select<Lanes...>(*this); }
  template <int... Lanes> constexpr __swizzle<__vec, Lanes...> __write() { return {*this}; }

 private:
  // Constant evaluation allows no pointer arithmetic between members.
  template <typename Lane, typename Lanes>
  static constexpr Lane& __pick(Lanes& lanes, int i) {
    if constexpr (N > 4) {
      return i == 0 ? lanes.x : lanes.__rest[i - 1];
    } else {
      if constexpr (N > 3) if (i == 3) return lanes.w;
      if constexpr (N > 2) if (i == 2) return lanes.z;
      return i == 1 ? lanes.y : lanes.x;
    }
  }

  static constexpr __lanes<T, N> __splat(T all) {
    __lanes<T, N> lanes{};
    for (int i = 0; i < N; i++) __pick<T>(lanes, i) = all;
    return lanes;
  }

  template <typename Part>
  static constexpr void __append(__lanes<T, N>& lanes, int& filled, Part part) {
    if constexpr (__is_vector<Part>) {
      for (int i = 0; i < __shape<Part>::lanes; i++) __pick<T>(lanes, filled++) = __convert<T>(part[i]);
    } else {
      __pick<T>(lanes, filled++) = __convert<T>(part);
    }
  }

  template <typename... Parts>
  static constexpr __lanes<T, N> __join(Parts... parts) {
    if constexpr (sizeof...(Parts) == N) {
      return {__convert<T>(parts)...};
    } else {
      __lanes<T, N> lanes{};
      int filled = 0;
      (__append(lanes, filled, parts), ...);
      return lanes;
    }
  }

  template <int... Lanes>
  static constexpr auto __select(__vec source) {
    static_assert(((Lanes < N) && ...), "the swizzle names a lane that the vector lacks");
    if constexpr (sizeof...(Lanes) == 1) return T(source[Lanes]...);
    else return vec<T, sizeof...(Lanes)>(source[Lanes]...);
  }
};

// Functions and operators apply lane by lane. Scalars take the first vector's type.
template <typename... Arguments> struct __first_vector {};
template <typename A, typename... Rest> struct __first_vector<A, Rest...> : __first_vector<Rest...> {};
template <typename T, int N, bool Packed, typename... Rest>
struct __first_vector<__vec<T, N, Packed>, Rest...> { using type = vec<T, N>; };

template <typename V, typename A>
constexpr auto __lane(A argument, int i) {
  if constexpr (__is_vector<A>) {
    static_assert(__shape<A>::lanes == __shape<V>::lanes, "the vectors differ in length");
    return __value<__element<A>>(argument[i]);
  } else {
    return __convert<__element<V>>(argument);
  }
}

#define __SIM_LANEWISE(name)                                                    \
  template <typename... A, typename V = typename __first_vector<A...>::type>    \
  constexpr auto name(A... arguments) {                                         \
    vec<decltype(name(__lane<V>(arguments, 0)...)), __shape<V>::lanes> result{}; \
    for (int i = 0; i < __shape<V>::lanes; i++) result[i] = name(__lane<V>(arguments, i)...); \
    return result;                                                              \
  }

// Operands are two vectors of one type, or a vector and a scalar that converts to it.
template <typename A, typename B, typename V = typename __first_vector<A, B>::type>
using __operands = enable_if_t<__is_convertible(A, V) && __is_convertible(B, V), V>;

#define __SIM_BINARY(op, Result)                                                 \
  template <typename A, typename B, typename V = __operands<A, B>>               \
  constexpr auto operator op(A a, B b) {                                         \
    vec<Result, __shape<V>::lanes> result{};                                     \
    for (int i = 0; i < __shape<V>::lanes; i++) result[i] = Result(__lane<V>(a, i) op __lane<V>(b, i)); \
    return result;                                                               \
  }

#define __SIM_ARITHMETIC(op)                                                                 \
  __SIM_BINARY(op, __element<V>)                                                             \
  template <typename T, int N, bool P, typename B, typename = __operands<vec<T, N>, B>>      \
  constexpr __vec<T, N, P>& operator op##=(__vec<T, N, P>& a, B b) { return a = a op b; } \
  template <typename V, int... Lanes, typename B>                                            \
  constexpr void operator op##=(__swizzle<V, Lanes...> a, B b) {                             \
    a = a.__target.template __read<Lanes...>() op b;                                         \
  }

#define __SIM_UNARY(op, Result)                                  \
  template <typename T, int N, bool P>                           \
  constexpr vec<Result, N> operator op(__vec<T, N, P> a) {    \
    vec<Result, N> result{};                                     \
    for (int i = 0; i < N; i++) result[i] = Result(op a[i]);     \
    return result;                                               \
  }

#define __SIM_STEP(op, step)                                                          \
  template <typename T, int N, bool P>                                                \
  constexpr __vec<T, N, P>& operator op(__vec<T, N, P>& a) { return a step 1; } \
  template <typename T, int N, bool P>                                                \
  constexpr vec<T, N> operator op(__vec<T, N, P>& a, int) {                        \
    vec<T, N> before = a;                                                             \
    return a step 1, before;                                                          \
  }

__SIM_ARITHMETIC(+) __SIM_ARITHMETIC(-) __SIM_ARITHMETIC(*) __SIM_ARITHMETIC(/) __SIM_ARITHMETIC(%)
__SIM_ARITHMETIC(&) __SIM_ARITHMETIC(|) __SIM_ARITHMETIC(^) __SIM_ARITHMETIC(<<) __SIM_ARITHMETIC(>>)
__SIM_BINARY(==, bool) __SIM_BINARY(<, bool) __SIM_BINARY(<=, bool) __SIM_BINARY(&&, bool)
__SIM_BINARY(!=, bool) __SIM_BINARY(>, bool) __SIM_BINARY(>=, bool) __SIM_BINARY(||, bool)
__SIM_UNARY(+, T) __SIM_UNARY(-, T) __SIM_UNARY(~, T) __SIM_UNARY(!, bool)
__SIM_STEP(++, +=) __SIM_STEP(--, -=)

// A swizzle on the left of an assignment.
template <typename Vector, int... Lanes>
struct __swizzle {
  static_assert(__builtin_popcount(((1 << Lanes) | ...)) == sizeof...(Lanes),
                "a swizzle that repeats a lane cannot be assigned to");
  Vector& __target;

  using Value = decltype(declval<Vector>().template __read<Lanes...>());

  constexpr void operator=(Value value) {
    int i = 0;
    ((__target[Lanes] = __lane<Value>(value, i++)), ...);
  }
};

} // namespace metal

#define __SIM_VECTOR_NAMES(T, N) \
  typedef metal::vec<T, N> T##N; \
  typedef metal::packed_vec<T, N> packed_##T##N;
#define __SIM_VECTORS(T) __SIM_VECTOR_NAMES(T, 2) __SIM_VECTOR_NAMES(T, 3) __SIM_VECTOR_NAMES(T, 4)

__SIM_VECTORS(bool) __SIM_VECTORS(half) __SIM_VECTORS(bfloat) __SIM_VECTORS(float)
__SIM_VECTORS(char) __SIM_VECTORS(short) __SIM_VECTORS(int) __SIM_VECTORS(long)
__SIM_VECTORS(uchar) __SIM_VECTORS(ushort) __SIM_VECTORS(uint) __SIM_VECTORS(ulong)
