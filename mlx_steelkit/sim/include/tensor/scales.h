// Metal 4.1's scale planes: one power of two for each 32 elements along a tensor's first axis.

namespace metal {

template <typename T> struct __bytes_beside { using type = uchar; };
template <typename T> struct __bytes_beside<device T> { using type = device uchar; };
template <typename T> struct __bytes_beside<threadgroup T> { using type = threadgroup uchar; };
template <typename T> struct __bytes_beside<constant T> { using type = constant uchar; };

template <typename Tag> constexpr constant bool __is_plane = false;

#if __SIM_MACOS >= 2700
struct metal_fp8_ue8m0_format {};
struct tensor_plane_data {};
struct tensor_plane_scales {};

template <typename Plane, typename Element, size_t First, size_t... Others>
struct tensor_blockwise {
  static_assert(__is_same(Plane, tensor_plane_scales), "the only plane is tensor_plane_scales");
  static_assert(__is_same(__value<Element>, metal_fp8_ue8m0_format),
                "scales must be metal_fp8_ue8m0_format");
  static_assert(First == 32 && ((Others == 1) && ...), "a block of scales must be 32 x 1");

  using plane_tag_type = Plane;
  using element_type = Element;
  using data_handle_type = typename __bytes_beside<Element>::type*;

  static constexpr constant size_t __rank = 1 + sizeof...(Others);
  static constexpr size_t get_block_size(size_t axis) { return axis ? 1 : First; }

  tensor_blockwise(data_handle_type data) : __data(data) {}

  data_handle_type __data;
};

template <typename Plane, typename Element, size_t... Sizes>
constexpr constant bool __is_plane<tensor_blockwise<Plane, Element, Sizes...>> = true;
#endif

} // namespace metal
