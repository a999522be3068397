// How a call runs under JAX_MKL_GUARD=1.
#pragma once

#include "runtime/target.h"

namespace jax_mkl {

// Runs the call on fenced copies of its arrays, with poison where the results go, and counts the
// kernel. Throws if the kernel wrote to an operand or outside its memory.
void RunGuarded(const Target& target, const Call& call);

}  // namespace jax_mkl
