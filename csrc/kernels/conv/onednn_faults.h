// The convolutions that oneDNN is known to get wrong. docs/checking.md lists the reports.
#pragma once

#include "kernels/conv/problem.h"
#include "runtime/usage.h"

namespace jax_mkl::conv {

bool HasKnownFault(const Usage& usage, const Problem& problem);

}  // namespace jax_mkl::conv
