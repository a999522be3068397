// Whether one of oneDNN's pooling primitives may run, with the check on first use if it needs one.
#pragma once

#include "kernels/pool/problem.h"
#include "runtime/onednn.h"

namespace jax_mkl::pool {

ShapeKinds KindsOf(const Problem& problem);

// `problem` is what one run of the primitive computes. That fits the caches, so it is tried whole.
bool MayRunForward(const Primitive& primitive, const Problem& problem, bool with_workspace);
bool MayRunBackward(const Primitive& primitive, const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::pool
