// Reductions of a cooperative destination, along its rows or its columns.

namespace mpp::tensor_ops {

enum class reduction_operation { sum, max, min };

template <typename T>
struct reduction_operation_identity {
  static constexpr constant T sum_identity = T(0);
  static constexpr constant T max_identity = metal::numeric_limits<T>::lowest();
  static constexpr constant T min_identity = metal::numeric_limits<T>::max();
};

template <__sim::Role R, typename Source, typename Results, typename T>
void __reduce(const Source& source, Results& results, reduction_operation operation, T identity) {
  using __sim::Combine;
  constexpr __sim::Sharing from = Source::layout::sharing(), to = Results::layout::sharing();
  static_assert(from.role == __sim::Role::destination, "only a destination can be reduced");
  static_assert(to.role == R, "the results were made for another reduction");
  static_assert(from.simdgroups == 1 && to.simdgroups == 1, "a reduction needs execution_simdgroup");
  static_assert(R == __sim::Role::per_row ? from.rows == to.rows : from.columns == to.columns,
                "the results have another length");
  static_assert(__is_same(typename Source::value_type, typename Results::value_type),
                "the element types must match");
  const Combine how = operation == reduction_operation::sum   ? Combine::sum
                      : operation == reduction_operation::max ? Combine::max
                                                              : Combine::min;
  const __sim::Reduction call = {source.__operand(), results.__operand(), how, ulong(&identity)};
  if (ulong table = __sim::meet<1>(ulong(&call))) __sim_reduce(table);
}

// The identity defaults to 0 whatever the operation, as Apple's does.
#define __SIM_REDUCTION(name, role)                                                            \
  template <typename Source, typename Results>                                                 \
  void name(Source& source, Results& results,                                                  \
            reduction_operation operation = reduction_operation::sum,                          \
            typename Source::value_type identity = {}) {                                       \
    __reduce<role>(source, results, operation, identity);                                      \
  }

__SIM_REDUCTION(reduce_rows, __sim::Role::per_row)
__SIM_REDUCTION(reduce_columns, __sim::Role::per_column)

template <typename Source, typename Results>
bool is_iterator_compatible(const Source&, const Results&) {
  return __sim_same_places(Source::layout::word, Results::layout::word);
}

} // namespace mpp::tensor_ops
