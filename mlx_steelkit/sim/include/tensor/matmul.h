// matmul2d: what Apple's headers refuse to compile. The arithmetic is in runtime/matmul.cpp.

namespace __sim {

// 0 for a lone thread, and -1 for what is no scope.
template <typename Scope> constexpr constant int simdgroups_in = -1;
template <> constexpr constant int simdgroups_in<metal::execution_thread> = 0;
template <size_t Count> constexpr constant int simdgroups_in<metal::execution_simdgroups<Count>> = Count;

template <typename T>
using Operated = metal::enable_if_t<is_tensor<metal::__seen<T>> || is_cooperative<metal::__seen<T>>,
                                    Stored<plain<T>>>;

} // namespace __sim

namespace mpp::tensor_ops {

template <__sim::Descriptor Packed, typename Scope>
class matmul2d {
  using Role = __sim::Role;

  static constexpr __sim::MatmulShape __shape() { return __sim::unpack(Packed); }
  static constexpr constant int M = __shape().m, N = __shape().n, K = __shape().k;
  static constexpr constant int __simdgroups = __sim::simdgroups_in<Scope>;

  static_assert(__simdgroups >= 0, "the scope must be execution_thread or execution_simdgroups");
  static_assert(M > 0 && N > 0 && K >= -1, "the descriptor's sizes must be positive");
  static_assert(M <= 512 && N <= 512, "the simulator takes tiles of up to 512 x 512");

  template <Role R, typename A, typename B>
  static constexpr __sim::Sharing __sharing() {
    const bool transposed = R == Role::left ? __shape().transpose_left
                                            : R == Role::right && __shape().transpose_right;
    const __sim::u16 rows = R == Role::right ? K : M, columns = R == Role::left ? K : N;
    return {transposed ? rows : columns, transposed ? columns : rows, __simdgroups, R, transposed,
            !__shape().relaxed && (__is_same(A, float) || __is_same(B, float))};
  }

  template <Role R, typename A, typename B, typename C, typename Index>
  static auto __make() {
    using T = metal::conditional_t<R == Role::left, A, metal::conditional_t<R == Role::right, B, C>>;
    constexpr __sim::Format a = __sim::format_of<A>, b = __sim::format_of<B>;
    static_assert(a != __sim::Format::other && b != __sim::Format::other &&
                      a != __sim::Format::i32 && b != __sim::Format::i32,
                  "no product takes this element type, nor any const one");
    static_assert(__sim::format_of<C> <= __sim::Format::i32,
                  "a destination holds float, half, bfloat or int");
    static_assert(__simdgroups > 0, "a lone thread has no cooperative tensors");
    if constexpr (R == Role::left || R == Role::right) {
      static_assert(__SIM_MACOS >= 2601, "cooperative inputs need macOS 26.1");
      static_assert(__simdgroups == 1, "a cooperative input needs execution_simdgroup");
      static_assert(K != -1, "a cooperative input needs a static k");
      static_assert(K <= 512, "the simulator takes cooperative inputs with k up to 512");
      static_assert(!__sim::is_packed(__sim::format_of<T>), "a cooperative input cannot be packed");
      static_assert(__is_same(Index, int), "the index type must be int");
    }
    static_assert(R != Role::per_column || __SIM_MACOS >= 2601, "column reductions need macOS 26.1");
    using Layout = __sim::Layout<__sharing<R, A, B>().word(), A, B, C>;
    return metal::cooperative_tensor<T, metal::dextents<Index, R >= Role::per_row ? 1 : 2>, Layout>();
  }

  template <Role R, typename A, typename B, typename Source>
  static auto __is_reusable() {
    constexpr __sim::Sharing from = Source::layout::sharing(), to = __sharing<R, A, B>();
    static_assert(from.role == Role::destination, "only a destination can become an input");
    static_assert(from.simdgroups == 1 && __simdgroups == 1, "a cooperative input needs execution_simdgroup");
    static_assert(__is_same(typename Source::value_type, metal::conditional_t<R == Role::left, A, B>),
                  "a destination keeps its element type as an input");
    static_assert(!to.transposed, "a destination cannot become a transposed input");
    static_assert(from.rows == to.rows && from.columns == to.columns,
                  "a destination keeps its shape as an input");
    return __sim_same_places(from.word(), to.word());
  }

  template <Role R, typename A, typename B, typename C, typename Index, typename Source>
  static auto __reuse(const Source& source) {
    const bool reusable = __is_reusable<R, A, B, __sim::plain<Source>>();
    __SIM_REQUIRE(reusable, "this destination has another layout than the input: test is_compatible first");
    auto input = __make<R, A, B, C, Index>();
    __builtin_memcpy(input.__slots, source.__slots, sizeof(input.__slots));
    return input;
  }

  template <Role R, typename T, typename A, typename B, typename C>
  static void __check_operand() {
    static_assert(T::get_rank() == 2, "operands must have rank 2");
    static_assert(__is_same(typename T::index_type, int), "the index type must be int");
    if constexpr (__sim::is_cooperative<T>) {
      using Layout = typename T::layout;
      static_assert(Layout::role == R, "a cooperative tensor was made for another operand");
      static_assert(__is_same(typename Layout::Left, A) && __is_same(typename Layout::Right, B) &&
                        __is_same(typename Layout::Destination, C),
                    "a cooperative tensor was made for other element types");
      static_assert(R == Role::destination || (__simdgroups == 1 && K != -1),
                    "a cooperative input needs execution_simdgroup and a static k");
      constexpr __sim::u64 expected = __sharing<R, A, B>().word();
      if constexpr (Layout::word != expected) {
        __sim_fault(ulong("a cooperative tensor was made for another descriptor or scope"));
      }
    } else {
      using Element = typename T::element_type;
      constexpr bool in_thread = __is_same(Element, __sim::Stored<T>);
      static_assert(__sim::in_device<Element> || (__simdgroups ? __sim::in_threadgroup<Element> : in_thread),
                    "simdgroups multiply device and threadgroup memory, a thread device and thread memory");
      static_assert(!T::__scaled || R != Role::destination, "a destination has no scale plane");
      static_assert(!T::__scaled || R != Role::left || !__shape().transpose_left,
                    "a scaled left operand cannot be transposed");
      static_assert(!T::__scaled || R != Role::right || __shape().transpose_right,
                    "a scaled right operand needs transpose_right");
      static_assert(!T::__scaled || !__is_same(C, int), "the simulator scales only floating sums");
    }
  }

  static constexpr bool __fits_thread(int size) { return size == 1 || size == 2 || size == 4 || size % 8 == 0; }
  static constexpr bool __fits_registers(int size) { return size == 16 || size == 32; }

 public:
  using scope = Scope;

  template <typename LeftOperand, typename RightOperand, typename DestinationOperand>
  void run(LeftOperand& left, RightOperand& right, DestinationOperand& destination) const {
    using L = metal::__value<LeftOperand>;
    using R = metal::__value<RightOperand>;
    using D = metal::__value<DestinationOperand>;
    using A = __sim::Operated<L>;
    using B = __sim::Operated<R>;
    using C = __sim::Operated<D>;
    static_assert(__sim::multiplies(__sim::format_of<A>, __sim::format_of<B>, __sim::format_of<C>),
                  "this macOS has no product of these element types, nor of const ones");
    __check_operand<Role::left, L, A, B, C>();
    __check_operand<Role::right, R, A, B, C>();
    __check_operand<Role::destination, D, A, B, C>();

    constexpr bool in_registers = __sim::is_cooperative<L> && __sim::is_cooperative<R>;
    static_assert(!in_registers || (__fits_registers(M) && __fits_registers(N) && __fits_registers(K) && M + N + K > 48),
                  "with two cooperative inputs, m, n and k are 16 or 32, and one of them is 32");
    static_assert(__simdgroups == 0 || (M % 8 == 0 && N % 8 == 0 && (M % 16 == 0 || N % 16 == 0)),
                  "m and n must be multiples of 8, and one of them of 16");
    static_assert(__simdgroups > 0 || (__fits_thread(M) && __fits_thread(N)),
                  "for a lone thread, m and n must be 1, 2, 4 or multiples of 8");
    static_assert(K == -1 || K % (__simdgroups && __sim::bits_of(__sim::format_of<B>) < 8 ? 32 : 16) == 0,
                  "a static k must be a multiple of 16, or of 32 with elements under a byte");
    __SIM_REQUIRE(K != 0, "k = 0 multiplies nothing; a dynamic k is dynamic_length_v<int>");
    __SIM_REQUIRE(__SIM_MACOS >= 2602 || in_registers || K == -1 || K % 32 == 0,
                  "before macOS 26.2, a static k is reported to be cut to a multiple of 32");

    constexpr __sim::MatmulShape shape = __shape();
    const __sim::Matmul call = {shape, __simdgroups ? 32 * __simdgroups : 1,
                                left.__operand(), right.__operand(), destination.__operand()};
    const ulong own = ulong(&call);
    if (__SIM_CHECKED && !(in_registers && __sim::is_cooperative<D>)) __sim_check_matmul(own);
    if constexpr (__simdgroups == 0) __sim_matmul(ulong(&own));
    else if (ulong table = __sim::meet<__simdgroups>(own)) __sim_matmul(table);
  }

  // These take element types.
#define __SIM_INPUT(side)                                                                          \
  template <typename A, typename B, typename C, typename Index = int>                              \
  auto get_##side##_input_cooperative_tensor() const {                                             \
    return __make<Role::side, metal::__seen<A>, metal::__seen<B>, metal::__seen<C>, Index>();      \
  }                                                                                                \
  template <typename A, typename B, typename C, typename Index = int, typename Source>             \
  auto get_##side##_input_cooperative_tensor(const Source& source) const {                         \
    return __reuse<Role::side, A, B, C, Index>(source);                                            \
  }                                                                                                \
  template <typename A, typename B, typename C, typename Source>                                   \
  bool is_compatible_as_##side##_input(const Source&) const {                                      \
    return __is_reusable<Role::side, A, B, __sim::plain<Source>>();                                \
  }                                                                                                \
  template <typename A, typename B, typename C, typename Index = int>                              \
  using cooperative_tensor_##side##_input_t = decltype(__make<Role::side, A, B, C, Index>());

  __SIM_INPUT(left)
  __SIM_INPUT(right)

  // These take the operands' own types. From Metal 4.1 on, decltype of a local variable is not
  // one, as it carries `thread`.
#define __SIM_RESULT(name, role)                                                            \
  template <typename L, typename R, typename C, typename Index = int>                       \
  using cooperative_tensor_##name##_t =                                                     \
      decltype(__make<role, __sim::Operated<L>, __sim::Operated<R>, metal::__seen<C>, Index>()); \
  template <typename L, typename R, typename C, typename Index = int>                       \
  cooperative_tensor_##name##_t<L, R, C, Index> get_##name##_cooperative_tensor() const { return {}; }

  __SIM_RESULT(destination, Role::destination)
  __SIM_RESULT(row_reduction_destination, Role::per_row)
  __SIM_RESULT(column_reduction_destination, Role::per_column)
};

} // namespace mpp::tensor_ops
