// <metal_type_traits>

namespace metal {

template <typename T, T Value>
struct integral_constant {
  static constexpr constant T value = Value;
  using value_type = T;
  using type = integral_constant;
  constexpr operator T() const { return Value; }
  constexpr T operator()() const { return Value; }
};
template <bool Value> using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, typename T = void> struct enable_if {};
template <typename T> struct enable_if<true, T> { using type = T; };
template <bool If, typename T = void> using enable_if_t = typename enable_if<If, T>::type;

template <bool, typename T, typename> struct conditional { using type = T; };
template <typename T, typename F> struct conditional<false, T, F> { using type = F; };
template <bool If, typename T, typename F> using conditional_t = typename conditional<If, T, F>::type;

template <typename T> struct __plain { using type = T; };
template <typename T> struct __plain<__private T> { using type = T; };
template <typename T> struct __plain<__generic T> { using type = T; };

template <typename T> struct __spaceless : __plain<T> {};
template <typename T> struct __spaceless<device T> { using type = T; };
template <typename T> struct __spaceless<constant T> { using type = T; };
template <typename T> struct __spaceless<threadgroup T> { using type = T; };

#if __METAL_VERSION__ >= 400
template <typename T> struct remove_addrspace : __spaceless<T> {};
template <typename T> using remove_addrspace_t = typename __spaceless<T>::type;
#endif

// The type of a local variable carries its address space only from Metal 4.1 on.
#if __METAL_VERSION__ >= 410
template <typename T> using __seen = T;
#else
template <typename T> using __seen = typename __plain<T>::type;
#endif

#define __SIM_TRANSFORM(name, builtin)                             \
  template <typename T> struct name { using type = builtin(T); }; \
  template <typename T> using name##_t = typename name<T>::type;

__SIM_TRANSFORM(remove_const, __remove_const)
__SIM_TRANSFORM(remove_volatile, __remove_volatile)
__SIM_TRANSFORM(remove_cv, __remove_cv)
__SIM_TRANSFORM(remove_reference, __remove_reference_t)
__SIM_TRANSFORM(remove_pointer, __remove_pointer)
__SIM_TRANSFORM(remove_extent, __remove_extent)
__SIM_TRANSFORM(make_signed, __make_signed)
__SIM_TRANSFORM(make_unsigned, __make_unsigned)

template <typename T> using __value = __remove_cv(typename __spaceless<__remove_reference_t(T)>::type);

#define __SIM_PREDICATE(name, test)                           \
  template <typename T> struct name : bool_constant<test> {}; \
  template <typename T> constexpr constant bool name##_v = name<T>::value;

__SIM_PREDICATE(is_void, __is_void(T))
__SIM_PREDICATE(is_integral, __is_integral(T))
__SIM_PREDICATE(is_floating_point, __is_floating_point(T))
__SIM_PREDICATE(is_arithmetic, __is_arithmetic(T))
__SIM_PREDICATE(is_scalar, __is_scalar(T))
__SIM_PREDICATE(is_signed, __is_signed(T))
__SIM_PREDICATE(is_unsigned, __is_unsigned(T))
__SIM_PREDICATE(is_const, __is_const(T))
__SIM_PREDICATE(is_pointer, __is_pointer(T))
__SIM_PREDICATE(is_reference, __is_reference(T))
__SIM_PREDICATE(is_array, __is_array(T))
__SIM_PREDICATE(is_enum, __is_enum(T))
__SIM_PREDICATE(is_class, __is_class(T))

template <typename A, typename B> struct is_same : bool_constant<__is_same(__seen<A>, __seen<B>)> {};
template <typename A, typename B> constexpr constant bool is_same_v = is_same<A, B>::value;

template <typename From, typename To>
struct is_convertible : bool_constant<
    __is_convertible(From, To) &&
    !(__is_same(__value<To>, bfloat) && __is_same(__value<From>, float))> {};
template <typename From, typename To>
constexpr constant bool is_convertible_v = is_convertible<From, To>::value;

template <typename... Tests> struct _disjunction : bool_constant<(Tests::value || ...)> {};

template <typename T> T declval();

// A hint that all threads hold the same value.
template <typename T> using uniform = T;
template <typename T> constexpr T make_uniform(T value) { return value; }

} // namespace metal
