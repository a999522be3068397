// The check on first use of a convolution kernel that no sweep has tested.
#pragma once

#include "kernels/conv/kernel.h"
#include "runtime/usage.h"

namespace jax_mkl::conv {

// The canary that a kernel on trial has after each piece of its scratch memory.
inline constexpr int64_t kTrialCanaryBytes = 16 << 10;

ShapeKinds KindsOf(const Problem& problem);

// Our own code applies the residual and the activation, so a trial needs neither.
Problem WithoutEpilogue(Problem problem);

// The same, cut down as far as keeps its kinds, its window and the remainders of its sizes.
Problem SmallProblemLike(const Problem& problem);

// Whether `kernel` keeps within its memory and gives what our own loops give, also beside
// infinities. It must be planned for `problem` and `threads`, with canaries.
bool PassesTrial(const Kernel& kernel, const Usage& usage, const Problem& problem,
                 const Threads& threads);

}  // namespace jax_mkl::conv
