// Bias, residual, activation and rounding, applied while a tile is in cache. oneDNN's own clamps
// would turn NaN into a bound.
#pragma once

#include "kernels/conv/kernel.h"
#include "runtime/isa.h"

namespace jax_mkl::conv {

// Sums for some of the result's pixels and channels. They may lie in the result itself.
struct Tile {
  const float* sums;
  int64_t stride;  // From one pixel to the next.
  Range pixels, channels;
};

template <Isa>
struct EpilogueLoops {
  static void Finish(const Problem& problem, const Buffers& buffers, const Tile& tile);
  static void Widen(DType dtype, const void* from, int64_t count, float* to);
  static void SumPixels(DType dtype, const void* from, int64_t pixels, int64_t channels, void* to);
};

inline void Finish(const Problem& problem, const Buffers& buffers, const Tile& tile) {
  JAX_MKL_DISPATCH(EpilogueLoops, Finish)(problem, buffers, tile);
}

// Whether sums that lie in the result are not yet its values.
inline bool NeedsFinish(const Problem& problem, const Buffers& buffers) {
  return problem.dtype != DType::kF32 || buffers.bias || buffers.residual || problem.activation;
}

inline void Widen(DType dtype, const void* from, int64_t count, float* to) {
  JAX_MKL_DISPATCH(EpilogueLoops, Widen)(dtype, from, count, to);
}

}  // namespace jax_mkl::conv
