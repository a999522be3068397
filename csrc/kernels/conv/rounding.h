// A layer of bytes whose input is float32. One pass rounds the input, and then any kernel for bytes
// reads the result. Each example is rounded alone, so no result depends on the rest of the batch.
#pragma once

#include "kernels/conv/kernel.h"

namespace jax_mkl::conv {

// `kernel` is planned for the same problem, which says that the source holds unsigned bytes.
Planned WithRoundedSource(const Problem& problem, Planned kernel, int threads);

// Some of an example's floats, from the start of a pixel on. Each is multiplied by its factor.
struct FactoredFloats {
  const float* data;
  int64_t size;
  const float* factors;
  int64_t period;  // After so many floats the factors repeat.
};

struct Extremes {
  float low = 0, high = 0;
};

template <Isa>
struct RoundingLoops {
  // Of the floats and 0. It means nothing if one is NaN.
  static Extremes FindExtremes(const FactoredFloats& floats);
  // Gives whether all were finite.
  static bool Round(const FactoredFloats& floats, float scale, uint8_t zero, uint8_t* to);
};

}  // namespace jax_mkl::conv
