// An activation, or its derivative, as a pass of its own.
#pragma once

#include "runtime/activation.h"
#include "runtime/isa.h"
#include "runtime/range.h"

namespace jax_mkl::activation {

struct Pass {
  DType dtype;
  Activation activation;
  const void* x;
  const void* factor;  // If given, the result is this times the derivative at x.
  void* result;
};

template <Isa>
struct Loops {
  static void Run(const Pass& pass, Range elements);
};

}  // namespace jax_mkl::activation
