// Layers whose result fits one vector for each pixel. There every multiplication would need a load
// of its own, so each loaded value is multiplied into all three taps of a row of the window.
#pragma once

#include "kernels/conv/panels.h"

namespace jax_mkl::conv {

inline constexpr int64_t kNarrowTaps = 3;
// Runs of pixels are a multiple of this long, and at most as long as the registers allow.
inline constexpr int64_t kNarrowRunStep = 4, kLongestNarrowRun = 28;

struct NarrowPlan {
  Problem problem;
  // From the source to the result, whichever the direction.
  std::array<Axis, 3> axes;
  int64_t run;
};

template <Isa>
struct NarrowLoops {
  // `rows` are the result's, over the batch. `filter` has a vector for each tap and source channel.
  static void Run(const NarrowPlan& plan, const Buffers& buffers, const float* filter, Range rows);
};

// Null for other problems, and without AVX-512's 32 registers.
std::unique_ptr<Kernel> PlanNarrow(const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::conv
