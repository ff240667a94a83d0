// metal::tensor, as a view that a kernel builds from a pointer. MLX binds no other kind.

namespace metal {

// Marks a default constructor, by which compiler/lint.py knows an array of tensors.
struct __blank_tensor {};

struct tensor_handle {};
struct tensor_inline {};

template <typename Element, typename Extents, typename Descriptor = tensor_handle, typename... Tags>
struct tensor {
  static_assert(__is_same(Descriptor, tensor_inline), "MLX binds no tensors: use tensor_inline");

  using element_type = Element;
  using value_type = __value<Element>;
  using extents_type = Extents;
  using index_type = typename Extents::index_type;
  using size_type = typename Extents::size_type;
  using rank_type = size_t;

  static constexpr constant size_t __rank = Extents::rank();
  static constexpr constant bool __packed = __sim::is_packed(__sim::format_of<value_type>);
  static constexpr constant int __bits =
      __packed ? __sim::bits_of(__sim::format_of<value_type>) : 8 * sizeof(value_type);

  using data_handle_type = conditional_t<__packed, typename __bytes_beside<Element>::type, Element>*;
  using __index = array<index_type, __rank>;

  static constexpr constant bool __scaled = sizeof...(Tags) > 0;
  static_assert(sizeof...(Tags) <= 1 && (__is_plane<Tags> && ...),
                "an inline tensor's only tag is one tensor_blockwise");
  static_assert(!__scaled || __bits <= 8, "elements with a scale plane have at most 8 bits");
  static_assert(((Tags::__rank == __rank) && ...), "a block has a size for each dimension");
  using __bytes = typename __bytes_beside<Element>::type*;
  static_assert((__is_same(typename Tags::data_handle_type, __bytes) && ...),
                "a scale plane must be in its tensor's address space");

  tensor(__blank_tensor = {}) : __data(), __sizes(), __strides() {}

  template <typename Sizes, typename Stride>
  tensor(data_handle_type data, const Sizes& sizes, const array<Stride, __rank>& strides,
         const Tags&... plane) : __scales((0ul + ... + ulong(plane.__data))) {
    for (size_t axis = 0; axis < __rank; axis++) __strides[axis] = strides[axis];
    __bind(data, sizes);
    for (size_t axis = 1; __scaled && axis < __rank; axis++) {
      __SIM_REQUIRE(__strides[axis] == __strides[axis - 1] * __sizes[axis - 1],
                    "nothing defines a scale plane's strides where its tensor's rows have gaps");
    }
  }

  template <typename Sizes>
  tensor(data_handle_type data, const Sizes& sizes) {
    static_assert(!__scaled, "a tensor with a scale plane needs its strides and the plane");
    for (size_t axis = 0; axis < __rank; axis++) {
      __strides[axis] = axis ? __strides[axis - 1] * sizes.extent(axis - 1) : 1;
    }
    __bind(data, sizes);
  }

  static constexpr size_t get_rank() { return __rank; }
  static constexpr size_t get_static_extent(rank_type axis) { return Extents::static_extent(axis); }
  index_type get_extent(rank_type axis) const { return __sizes[axis]; }
  index_type get_stride(rank_type axis) const { return __strides[axis]; }

  Element& operator[](__index at) const {
    static_assert(!__packed, "a packed format has no single elements");
    __SIM_REQUIRE(__holds(at), "tensor subscript out of range");
    return __data[__offset(at)];
  }

  // Here t[i, j] is the comma operator, and arrives as t[j].
  Element& operator[](index_type at) const {
    static_assert(__rank == 1, "a tensor takes one index for each dimension, and the simulator "
                               "lacks t[i, j]: write t[{i, j}]");
    return (*this)[__index{at}];
  }

  // Repeats an axis of extent 1, and gives zero outside.
  template <typename... Indices>
  value_type get(Indices... indices) const {
    __index at = __indices(indices...);
    for (size_t axis = 0; axis < __rank; axis++) {
      if (__sizes[axis] == 1 && at[axis] > 0) at[axis] = 0;
    }
    return __holds(at) ? (*this)[at] : value_type(0);
  }

  template <typename... Indices>
  void set(value_type value, Indices... indices) const {
    if (__index at = __indices(indices...); __holds(at)) (*this)[at] = value;
  }

  template <size_t... Wanted, typename... Indices>
  auto slice(Indices... indices) const {
    using Sizes = conditional_t<
        sizeof...(Wanted) == 0, dextents<index_type, __rank>, extents<index_type, Wanted...>>;
    static_assert(Sizes::rank() == __rank, "a slice has an extent for each dimension, or none");
    static_assert(__keeps_static<Wanted...>(), "a static extent cannot be sliced dynamically");

    const __index origin = __indices(indices...);
    Sizes sizes;
    for (size_t axis = 0; axis < __rank; axis++) {
      const long rest = long(__sizes[axis]) - long(origin[axis]);
      __SIM_REQUIRE(origin[axis] >= 0 && rest >= 0, "a slice starts outside its tensor");
      if (Sizes::static_extent(axis) == dynamic_extent) sizes.__sizes[axis] = rest;
      __SIM_REQUIRE(long(sizes.extent(axis)) <= rest, "a static slice overhangs its tensor");
    }
    const long offset = __offset(origin), bytes = offset * __bits / 8;
    __SIM_REQUIRE(!(__packed || __scaled) || origin[0] % 32 == 0,
                  "a packed or scaled slice must start at a multiple of 32");
    __SIM_REQUIRE(__sliced + bytes < 1l << 31,
                  "a slice's offset wraps at 2 GiB: advance the pointer, then build the tensor");
    return tensor<Element, Sizes, tensor_inline, Tags...>(
        __sliced + bytes, __scaled ? __scales + offset / 32 : 0,
        __data + (__packed ? bytes : offset), sizes, __strides);
  }

  __sim::Operand __operand() const {
    return {ulong(__data), 0, __sim::format_of<value_type>, int(__sizes[0]),
            __rank > 1 ? int(__sizes[__rank - 1]) : 1, __rank > 1 ? int(__strides[__rank - 1]) : 0,
            __scales};
  }

 private:
  template <typename, typename, typename, typename...> friend struct tensor;

  data_handle_type __data;
  index_type __sizes[__rank], __strides[__rank];
  long __sliced = 0;  // bytes past the pointer that the kernel gave
  ulong __scales = 0;  // the address of the first element's scale

  template <typename Sizes>
  tensor(long sliced, ulong scales, data_handle_type data, const Sizes& sizes,
         const index_type* strides)
      : __sliced(sliced), __scales(scales) {
    for (size_t axis = 0; axis < __rank; axis++) __strides[axis] = strides[axis];
    __bind(data, sizes);
  }

  template <typename Sizes>
  void __bind(data_handle_type data, const Sizes& sizes) {
    static_assert(Sizes::rank() == __rank, "the extents must have the tensor's rank");
    __data = data;
    for (size_t axis = 0; axis < __rank; axis++) {
      __sizes[axis] = sizes.extent(axis);
      __SIM_REQUIRE(__sizes[axis] >= 0 && __strides[axis] >= 0,
                    "a tensor has a negative extent or stride");
      __SIM_REQUIRE(get_static_extent(axis) == dynamic_extent || get_static_extent(axis) == __sizes[axis],
                    "a tensor's extent differs from the static one in its type");
    }
    __SIM_REQUIRE(__strides[0] == 1, "a tensor's stride 0 must be 1");
    __SIM_REQUIRE(!(__packed || __scaled) || __sizes[0] % 32 == 0,
                  "a packed or scaled tensor's extent 0 must be a multiple of 32");
    if constexpr (__packed) {
      const ulong starts = (ulong(data) - __sliced) | (__rank > 1 ? __strides[__rank > 1] * __bits / 8 : 0);
      __SIM_REQUIRE(starts % 128 == 0, "a packed tensor's rows must be 128-byte aligned");
    }
  }

  template <size_t... Wanted>
  static constexpr bool __keeps_static() {
    size_t axis = 0;
    return ((get_static_extent(axis++) == dynamic_extent || Wanted != dynamic_extent) && ...);
  }

  template <typename... Indices>
  static __index __indices(Indices... indices) {
    static_assert(sizeof...(Indices) == __rank, "a tensor takes one index for each dimension");
    return {index_type(indices)...};
  }

  bool __holds(__index at) const {
    for (size_t axis = 0; axis < __rank; axis++) {
      if (at[axis] < 0 || at[axis] >= __sizes[axis]) return false;
    }
    return true;
  }

  long __offset(__index at) const {
    long offset = 0;
    for (size_t axis = 0; axis < __rank; axis++) offset += long(at[axis]) * __strides[axis];
    return offset;
  }
};

template <typename T, typename Sizes, typename... Strides>
tensor(device T*, Sizes, Strides...) -> tensor<device T, __value<Sizes>, tensor_inline>;
template <typename T, typename Sizes, typename... Strides>
tensor(threadgroup T*, Sizes, Strides...) -> tensor<threadgroup T, __value<Sizes>, tensor_inline>;

} // namespace metal

namespace __sim {

template <typename T> constexpr constant bool is_tensor = false;
template <typename T, typename Extents, typename... Tags>
constexpr constant bool is_tensor<metal::tensor<T, Extents, metal::tensor_inline, Tags...>> = true;

// An operand's elements, with any const that they have.
template <typename Tensor>
using Stored = typename metal::__spaceless<typename Tensor::element_type>::type;

template <typename T> constexpr constant bool in_device = false;
template <typename T> constexpr constant bool in_device<device T> = true;
template <typename T> constexpr constant bool in_threadgroup = false;
template <typename T> constexpr constant bool in_threadgroup<threadgroup T> = true;

} // namespace __sim
