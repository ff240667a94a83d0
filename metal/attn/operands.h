// What attention reads: arrays of (batch, heads, length, dim), with any strides.
//
// Layout: each is a Tensor with two batch axes, the head innermost.
// Bounds: batches and heads are not checked.
#pragma once

#include <steelkit/core/tensor.h>

namespace steelkit {
namespace attn {

// The indices of one score, as FlexAttention's (b, h, q_idx, kv_idx). `head` is the query's.
struct Indices {
  int batch;
  int head;
  int query;
  int key;
};

struct Sizes {
  int batches;
  int heads;
  int kv_heads;
  int queries;
  int keys;

  static STEELKIT_FUNC Sizes of(const constant int* q_shape, const constant int* k_shape) {
    return {q_shape[0], q_shape[1], k_shape[1], q_shape[2], k_shape[2]};
  }

  // Of tokens and a pool of pages. `keys` are those of one page.
  static STEELKIT_FUNC Sizes of_pages(const constant int* q_shape, const constant int* k_shape) {
    return {1, q_shape[1], k_shape[2], q_shape[0], k_shape[1]};
  }

  // The query heads that share a head of K and V.
  STEELKIT_FUNC int group() const thread { return uint(heads) / uint(kv_heads); }
};

template <typename T>
using Heads = Tensor<T, 2>;

// Axes past the first four are ignored.
template <typename T>
STEELKIT_FUNC Heads<T>
heads_of(const device T* data, const constant int64_t* strides, int length, int dim) {
  return {{data, strides[2], strides[3], length, dim}, {strides[1], strides[0]}};
}

// An array of (batch, length, heads, dim), as a pool of pages is.
template <typename T>
STEELKIT_FUNC Heads<T>
pages_of(const device T* data, const constant int64_t* strides, int length, int dim) {
  return {{data, strides[1], strides[3], length, dim}, {strides[2], strides[0]}};
}

// An array of (length, heads, dim), as one batch.
template <typename T>
STEELKIT_FUNC Heads<T>
tokens_of(const device T* data, const constant int64_t* strides, int length, int dim) {
  return {{data, strides[0], strides[2], length, dim}, {strides[1], 0}};
}

// One head's (length, dim) matrix, of Heads or of a QuantizedTensor.
template <typename Array>
STEELKIT_FUNC typename Array::Matrix head_of(const thread Array& array, int batch, int head) {
  return array.matrix({{head, batch}});
}

// A score's product is q . k over Dim, plus q_extra . k_extra over ExtraDim, which may be 0.
// Keys and Values are each Heads<T>, or a QuantizedTensor with a row for each key.
template <
    typename T, int Dim, int ValueDim, int ExtraDim = 0, typename Keys_ = Heads<T>,
    typename Values_ = Heads<T>>
struct Operands {
  using Element = T;
  using Keys = Keys_;
  using Values = Values_;
  STEELKIT_CONST int kDim = Dim;
  STEELKIT_CONST int kValueDim = ValueDim;
  STEELKIT_CONST int kExtraDim = ExtraDim;
  STEELKIT_CONST bool kHasExtra = ExtraDim > 0;
  STEELKIT_CONST int kExtraWidth = kHasExtra ? ExtraDim : 8; // a type needs some width

  static_assert(
      Dim > 0 && ValueDim > 0 && (Dim | ValueDim | ExtraDim) % 8 == 0,
      "head dims must be multiples of 8");

  Sizes sizes;
  Heads<T> q;
  Keys k;
  Values v;
  Heads<T> q_extra;
  Heads<T> k_extra;
};

} // namespace attn
} // namespace steelkit
