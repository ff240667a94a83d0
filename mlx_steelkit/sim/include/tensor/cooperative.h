// metal::cooperative_tensor. Each thread has only its slots; the runtime knows what is in them.

namespace __sim {

// A cooperative tensor's layout: its Sharing, and the element types of the product it is for.
template <u64 Word, typename Left_, typename Right_, typename Destination_>
struct Layout {
  using Left = Left_;
  using Right = Right_;
  using Destination = Destination_;

  static constexpr constant u64 word = Word;
  static constexpr Sharing sharing() { return __builtin_bit_cast(Sharing, Word); }
  static constexpr constant Role role = sharing().role;
  static constexpr constant int capacity = sharing().capacity();
};

template <typename Owner>
struct SlotIterator {
  Owner* __owner;
  int __slot;

  auto& operator*() const { return (*__owner)[__slot]; }
  SlotIterator operator+(int steps) const { return {__owner, __slot + steps}; }
  SlotIterator& operator++() { return __slot++, *this; }
  SlotIterator operator++(int) { return {__owner, __slot++}; }
  bool operator==(SlotIterator other) const { return __slot == other.__slot; }
  bool operator!=(SlotIterator other) const { return __slot != other.__slot; }
  bool is_valid_element() const { return __owner->is_valid_element(__slot); }
  auto get_multidimensional_index() const { return __owner->get_multidimensional_index(__slot); }
};

// Every thread in scope must come here together. Returns what __sim_gather does.
template <int Simdgroups>
u64 meet(u64 argument) {
  __SIM_REQUIRE(Simdgroups == 1 || Simdgroups * 32 == __sim_query(Query::group_size, 0) *
                    __sim_query(Query::group_size, 1) * __sim_query(Query::group_size, 2),
                "execution_simdgroups<N> needs N to be 1, or all of the threadgroup's simdgroups");
  return __sim_gather(Simdgroups == 1 ? Scope::simd : Scope::group, argument);
}

} // namespace __sim

namespace metal {

template <typename T, typename Extents, typename Layout>
struct cooperative_tensor {
  using element_type = T;
  using value_type = T;
  using extents_type = Extents;
  using index_type = typename Extents::index_type;
  using thread_index_type = ushort;
  using thread_size_type = ushort;
  using layout = Layout;
  using iterator = __sim::SlotIterator<cooperative_tensor>;
  using const_iterator = __sim::SlotIterator<const cooperative_tensor>;

  // Nothing specifies a new tensor's contents, so they are NaN.
  cooperative_tensor(__blank_tensor = {}) { __builtin_memset(__slots, 0xff, sizeof(__slots)); }

  static constexpr size_t get_rank() { return Extents::rank(); }
  ushort get_capacity() const { return Layout::capacity; }
  bool is_valid_element(ushort slot) const { return __sim_place(Layout::word, slot) >= 0; }

  array<index_type, Extents::rank()> get_multidimensional_index(ushort slot) const {
    const int place = __sim_place(Layout::word, slot);
    __SIM_REQUIRE(place >= 0, "this slot of the cooperative tensor holds no element");
    if constexpr (Extents::rank() == 1) return {index_type(place)};
    else return {index_type(place & 0xffff), index_type(place >> 16)};
  }

#define __SIM_SLOT_ACCESS(qualifier, Iterator)                                             \
  qualifier T& operator[](ushort slot) qualifier {                                         \
    __SIM_REQUIRE(__sim_place(Layout::word, slot) >= 0,                                    \
                  "this slot of the cooperative tensor holds no element");                 \
    return __slots[slot];                                                                  \
  }                                                                                        \
  Iterator begin() qualifier { return {this, 0}; }                                         \
  Iterator end() qualifier { return {this, Layout::capacity}; }                            \
  Iterator get_iterator(ushort slot) qualifier { return {this, slot}; }                    \
  template <typename Source>                                                               \
  Iterator map_iterator(__sim::SlotIterator<Source> at) qualifier { return {this, __map(at)}; }

  __SIM_SLOT_ACCESS(, iterator)
  __SIM_SLOT_ACCESS(const, const_iterator)

  T get(ushort slot) const { return (*this)[slot]; }
  void set(ushort slot, T value) { (*this)[slot] = value; }

  template <typename Element, typename Sizes>
  void load(const tensor<Element, Sizes, tensor_inline>& source) { __transfer(source, false); }

  template <typename Element, typename Sizes>
  void store(tensor<Element, Sizes, tensor_inline>& target) const { __transfer(target, true); }

  __sim::Operand __operand() const { return {ulong(__slots), Layout::word, __sim::format_of<T>}; }

  T __slots[Layout::capacity];

 private:
  template <typename Element, typename Sizes>
  void __transfer(const tensor<Element, Sizes, tensor_inline>& memory, bool store) const {
    static_assert(__is_same(typename __spaceless<Element>::type, T),
                  "load and store convert nothing: the element types must match, without const");
    static_assert(Sizes::rank() <= Extents::rank(), "the tensor's rank is too high");
    static_assert(__sim::in_device<Element> || __sim::in_threadgroup<Element>,
                  "a cooperative tensor moves only to and from device and threadgroup memory");
    __sim::meet<Layout::sharing().simdgroups>(0);
    const __sim::Operand slots = __operand(), elements = memory.__operand();
    __sim_transfer(ulong(&slots), ulong(&elements), store);
  }

  // The slot of this reduction that the element at `at` went into.
  template <typename Source>
  int __map(__sim::SlotIterator<Source> at) const {
    constexpr __sim::Sharing from = Source::layout::sharing(), to = Layout::sharing();
    constexpr bool by_row = to.role == __sim::Role::per_row;
    static_assert(from.role == __sim::Role::destination && Extents::rank() == 1,
                  "map_iterator leads from a product's destination to its reduction");
    static_assert(from.simdgroups == 1 && to.simdgroups == 1, "map_iterator needs one simdgroup");
    static_assert(by_row ? from.rows == to.rows : from.columns == to.columns,
                  "the reduction has another length");
    static_assert(__is_same(typename Source::value_type, T), "the element types must match");
    __SIM_REQUIRE(__sim_same_places(from.word(), to.word()), "the iterators are not compatible");
    const int wanted = at.get_multidimensional_index()[by_row];
    int slot = 0;
    while (slot < Layout::capacity && __sim_place(Layout::word, slot) != wanted) slot++;
    return slot;
  }
};

} // namespace metal

namespace __sim {

template <typename T> constexpr constant bool is_cooperative = false;
template <typename T, typename Extents, typename Layout>
constexpr constant bool is_cooperative<metal::cooperative_tensor<T, Extents, Layout>> = true;

} // namespace __sim
