// From a call of any of the convolution's targets to its problem and its arrays.
#pragma once

#include "kernels/conv/problem.h"

namespace jax_mkl::conv {

// Throws std::invalid_argument unless every shape, dtype and attribute fits. Reads no data.
Problem ParseProblem(const Call& call);

Buffers BuffersOf(const Call& call, const Problem& problem, int64_t instance);

// For a call that is several in one: the attributes that have this name and an underscore before
// their own.
std::vector<Attribute> AttributesOfStage(const Call& call, std::string_view name);

}  // namespace jax_mkl::conv
