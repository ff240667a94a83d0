// The sizes of a tensor, and the threads that work on one.

namespace metal {

constexpr constant size_t dynamic_extent = ~0ul;

template <typename Index, size_t... Static>
struct extents {
  using index_type = Index;
  using size_type = make_unsigned_t<Index>;
  using rank_type = size_t;

  Index __sizes[sizeof...(Static)] = {Index(Static == dynamic_extent ? 0 : Static)...};

  constexpr extents() = default;

  // Takes every size, or only the dynamic ones.
  template <typename... Sizes, enable_if_t<(__is_arithmetic(Sizes) && ...), int> = 0>
  constexpr explicit extents(Sizes... sizes) {
    static_assert(sizeof...(Sizes) == rank() || sizeof...(Sizes) == rank_dynamic(),
                  "extents takes every size, or every dynamic one");
    const Index given[] = {Index(sizes)...};
    for (size_t axis = 0, next = 0; axis < rank(); axis++) {
      if (sizeof...(Sizes) == rank() || static_extent(axis) == dynamic_extent) {
        __sizes[axis] = given[next++];
      }
    }
  }

  static constexpr rank_type rank() { return sizeof...(Static); }
  static constexpr rank_type rank_dynamic() { return ((Static == dynamic_extent) + ... + 0); }

  static constexpr size_t static_extent(rank_type axis) {
    size_t found = 0;
    return ((found = axis-- == 0 ? Static : found), ...);
  }

  constexpr Index extent(rank_type axis) const { return __sizes[axis]; }
};

template <typename Index, size_t Rank, size_t... Dynamic>
struct __dextents : __dextents<Index, Rank - 1, dynamic_extent, Dynamic...> {};
template <typename Index, size_t... Dynamic>
struct __dextents<Index, 0, Dynamic...> { using type = extents<Index, Dynamic...>; };
template <typename Index, size_t Rank> using dextents = typename __dextents<Index, Rank>::type;

struct execution_thread {};
template <size_t Count> struct execution_simdgroups {};
using execution_simdgroup = execution_simdgroups<1>;

} // namespace metal
