// A paged cache. A sequence's key i is row i % PageSize of the page that entry i / PageSize of its
// block table names. The loaders ask locate() where a key lies, and then read it as usual.
//
// Layout: the pool is a Tensor or a QuantizedTensor whose batch axis counts pages.
// Bounds: a key outside [begin, end) stands for the nearest one inside, so only those keys' table
// entries are read. They are trusted: kernels/attention_schedule.h has checked them.
#pragma once

#include <steelkit/attn/operands.h>
#include <steelkit/quant/tensor.h>

namespace steelkit {
namespace attn {

// Every page size is a multiple of this, so that an aligned run of so many keys lies in one page.
STEELKIT_CONST int kPageUnit = 16;

// The keys of a block that are sure to lie in one page, if blocks start at multiples of as many.
// A block's size is a power of two. Without pages, it is the whole block.
STEELKIT_FUNC constexpr int aligned_run(int page_size, int block_size) {
  return page_size ? lesser(page_size & -page_size, block_size) : block_size;
}

// Whether the step from page to page fits 32 bits, which halves the cost of finding a page. With
// one page, the step does not matter.
template <typename T>
STEELKIT_FUNC bool has_near_pages(const thread Heads<T>& pool, int pages) {
  return pages == 1 || ulong(pool.batch_strides[1]) < 1u << 30;
}

template <typename Format>
STEELKIT_FUNC bool has_near_pages(const thread QuantizedTensor<Format, 2, true>& pool, int pages) {
  return has_near_pages(pool.words, pages) && has_near_pages(pool.scales, pages) &&
      has_near_pages(pool.biases, pages);
}

// The same pool, for a compiler that is to know it.
template <typename T>
STEELKIT_FUNC Heads<T> with_near_pages(Heads<T> pool) {
  return {pool.first, {pool.batch_strides[0], int(pool.batch_strides[1])}};
}

template <typename Format>
STEELKIT_FUNC QuantizedTensor<Format, 2, true>
with_near_pages(QuantizedTensor<Format, 2, true> pool) {
  return {with_near_pages(pool.words), with_near_pages(pool.scales), with_near_pages(pool.biases)};
}

// One head of one sequence's K or V, from key `top` on.
template <typename Array, int PageSize>
struct PagedView {
  using Matrix = typename Array::Matrix;

  static_assert(PageSize > 0 && PageSize % kPageUnit == 0, "a page must be a multiple of 16 keys");

  Array pool;
  int pages;
  int head;
  const device int* table;
  int begin;
  int end;
  int top;

  STEELKIT_FUNC PagedView from(int row, int) const thread {
    return {pool, pages, head, table, begin, end, top + row};
  }

  STEELKIT_FUNC bool is_near() const thread {
    return head_of(pool, 0, 0).is_near() && has_near_pages(pool, pages);
  }

  STEELKIT_FUNC uint key(int row) const thread {
    return lesser(greater(top + row, begin), end - 1);
  }

  // `Near` promises is_near().
  template <bool Near = false>
  STEELKIT_FUNC Matrix page_of(uint key) const thread {
    const Array all = Near ? with_near_pages(pool) : pool;
    return head_of(all, table[key / PageSize], head);
  }
};

// Row `top + row` of a matrix, where row `top` exists.
template <typename Matrix>
struct Located {
  Matrix matrix;
  int top;
  int row;
};

// Where `Rows` adjacent keys lie, the first of which is `top + row`. In a paged cache that must be
// a multiple of Rows, and the others may be unused slots of its page, which the caller must mask.
template <int Rows, bool Near = false, typename Matrix>
STEELKIT_FUNC Located<Matrix> locate(Matrix source, int top, int row) {
  return {source, top, row};
}

template <int Rows, bool Near = false, typename Array, int PageSize>
STEELKIT_FUNC Located<typename Array::Matrix>
locate(PagedView<Array, PageSize> source, int top, int row) {
  static_assert(kPageUnit % Rows == 0, "a lane's keys must divide 16");
  const uint key = source.key(top + row) / Rows * Rows;
  return {source.template page_of<Near>(key), 0, int(key % PageSize)};
}

} // namespace attn
} // namespace steelkit
