// The hidden weights, and their product with a group's rows. Unless they come packed, they are
// packed for the length of one call.
#pragma once

#include <span>

#include "gemm/tile.h"
#include "kernels/recurrent/plan.h"
#include "runtime/memory.h"

namespace jax_mkl::recurrent {

// Forward, a part's columns are its units of each gate in turn. Backward, the weights are
// transposed, and its columns are its units.
class Weights {
 public:
  Weights(const Problem& problem, Direction direction, const Pieces& parts, const Threads& threads);

  int64_t depth() const { return depth_; }
  int64_t Columns(int64_t part) const { return runs_ * GateStride(part); }
  // From a unit's column to that of its next gate.
  int64_t GateStride(int64_t part) const {
    return parts_.count == 1 ? parts_.all.size() : RoundUp(parts_[part].size(), gemm::kLineColumns);
  }

  // Multiplies the listed rows of `a` into the same rows of `c`. Strides count floats. Steps pass
  // over the weights in turn `upwards` and not, and so each begins with those that are in cache.
  void Multiply(int64_t instance, int64_t part, std::span<const int64_t> rows, const float* a,
                int64_t a_stride, float* c, int64_t c_stride, bool upwards) const;

 private:
  gemm::Factor At(int64_t instance, int64_t part, int64_t row, int64_t column) const;

  const Problem& problem_;
  Pieces parts_;
  int64_t depth_, runs_, line_stride_;
  Scratch packed_;
};

}  // namespace jax_mkl::recurrent
