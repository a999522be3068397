// Winograd's F(2x2, 3x3), which takes 16 multiplications for a tile of four pixels in place of 36.
// Its coefficients are 1 and 1/2, so it rounds about as well as a direct sum.
#pragma once

#include "kernels/packed/loops.h"

namespace jax_mkl::packed {

inline constexpr int kTilePoints = 16;

bool SuitsWinograd(const Problem& problem, int threads);

// Computes one instance. Gives false, and leaves the result to be computed again, if any sum is not
// finite: the transforms would turn an infinity into NaN.
bool RunWinograd(const Problem& problem, const Operands& operands, const Threads& threads);

// Strides count floats from one of a tile's 16 points to the next.
template <Isa>
struct WinogradLoops {
  // One block of packed weights, as a block with a 4x4 window.
  static void TransformWeights(const float* from, int64_t steps, float* to);
  static void TransformInput(const float* const* pixels, int64_t channels, float* to,
                             int64_t stride);
  // Writes the sums of four pixels, and gives whether they are all finite.
  static bool TransformSums(const float* from, int64_t stride, int64_t channels,
                            float* const* pixels);
};

}  // namespace jax_mkl::packed
