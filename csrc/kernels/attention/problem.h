// An attention call, checked, and where each of its heads and rows lies.
#pragma once

#include <vector>

#include "gemm/pack.h"
#include "runtime/call.h"

namespace jax_mkl::attention {

// One key head of one example. A group of query heads reads it.
struct Head {
  int64_t example, index;
};

// (*batch, length, heads, size), or with heads and length swapped. Strides count elements.
struct Sequences {
  Sequences() = default;
  Sequences(const Array& array, bool heads_first);

  // Its rows go through the heads of `head`'s group, for each position in turn.
  gemm::View View(Head head, Range positions) const;
  Sequences WithData(void* other) const;

  DType dtype;
  void* data;
  int64_t heads, length, size, head_stride, position_stride;
  int64_t group = 1;
};

// (*batch, heads, queries, keys), where an axis with one entry is shared and has a stride of 0.
struct PerScore {
  int64_t Offset(Dims batch, int64_t example, int64_t query_head) const;

  bool given = false;
  const void* data = nullptr;
  std::vector<int64_t> batch_strides;
  int64_t head_stride = 0, query_stride = 0, key_stride = 0;
};

struct Problem {
  // The query is the operand `first`, and all that is optional follows the key and the value.
  Problem(const Call& call, int64_t first, const Array& result, const Array& workspace);

  int64_t heads() const { return Product(batch) * key.heads; }
  bool hides() const;
  // The keys that the window and the lengths let a query see.
  Range Visible(int64_t example, int64_t position) const;
  // A row's largest score, and the inverse of the sum of its powers.
  float* Statistics(int64_t example, int64_t query_head, int64_t position) const {
    return workspace + ((example * query.heads + query_head) * query.length + position) * 2;
  }

  Dims batch;
  Sequences query, key, value, result;
  float* workspace;
  PerScore bias, mask, keep;
  const int32_t *query_lengths = nullptr, *key_lengths = nullptr;
  int64_t left, right;
  float scale, fill, keep_scale;
  bool bias_last;  // Whether the bias is added to the fill too.
};

}  // namespace jax_mkl::attention
