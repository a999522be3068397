// What one step does to one example, apart from the product with the hidden weights.
#pragma once

#include "kernels/recurrent/problem.h"
#include "runtime/isa.h"
#include "runtime/range.h"

namespace jax_mkl::recurrent {

// The arrays of a call. Untyped ones have the problem's dtype, and optional ones may be null.
struct ForwardArrays {
  const void *projected, *bias, *first[2] = {};
  void *y, *last[2] = {}, *cell_states = nullptr;
  // The workspace. `gates` may lie where `projected` does.
  float *gates = nullptr, *extra = nullptr;
  void* previous = nullptr;
};

struct BackwardArrays {
  const float *gates, *extra;
  const void *previous, *dy, *dlast[2] = {}, *dcell_states = nullptr;
  void *drives[2] = {}, *dfirst[2] = {};  // The first drive may lie where `gates` does.
};

// Some units of one example, in one phase. The first phase forward reads the first state, the last
// phase backward writes its cotangent, and every other phase is a step. The pointers are to scratch
// memory, in which whole vectors may be read. They may be written too, except in the factor
// backward, whose gates adjoin.
struct Row {
  int64_t instance, example;
  Range units;
  int64_t step, position;  // Outside the steps, `step` is -1.
  bool live;
  // The product, from the first of `units` on, or null if there was none.
  const float* product;
  int64_t gate_stride;
  // The left factor of this phase's product and of the next one's: the hidden state, or the
  // cotangents of the hidden product.
  const float* factor;
  float* next_factor;
  // The rest of the state, or of its cotangent.
  float *h, *c;
};

template <Isa>
struct CellLoops {
  static void Forward(const Problem& problem, const ForwardArrays& arrays, const Row& row);
  static void Backward(const Problem& problem, const BackwardArrays& arrays, const Row& row);
};

}  // namespace jax_mkl::recurrent
