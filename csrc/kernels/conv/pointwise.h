// Pointwise convolutions and dense layers. Their pixels are already the rows of a matrix, so they
// are read where they lie, and a sum goes from its register straight to the result.
#pragma once

#include "kernels/conv/panels.h"

namespace jax_mkl::conv {

// Some pixels, times a block of the filter that stays in the second-level cache.
struct PointwiseProduct {
  const float* source;  // The first of these pixels.
  const float* panels;
  int64_t depth, width;  // Of each panel.
  Range pixels, channels;
  // Takes the sums, one row of whole panels for each pixel, if the caller is to finish them.
  float* sums;
};

template <Isa>
struct PointwiseLoops {
  // Without `sums`, the result must be float32 and the activation a clamp.
  static void Multiply(const Problem& problem, const Buffers& buffers,
                       const PointwiseProduct& product);
};

// For the forward direction and the input's gradient. Null where the general product is faster.
std::unique_ptr<Kernel> PlanPointwise(const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::conv
