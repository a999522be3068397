// The loop over a layer's steps, which is the same in both directions.
#pragma once

#include <functional>

#include "kernels/recurrent/cells.h"
#include "kernels/recurrent/plan.h"

namespace jax_mkl::recurrent {

// There is one phase more than there are steps. Each multiplies the factor that the phase before it
// left by the weights, and then gives every row to `cell`, which must not throw.
void RunSteps(const Problem& problem, Direction direction, const Plan& plan, const Threads& threads,
              const std::function<void(const Row&)>& cell);

}  // namespace jax_mkl::recurrent
