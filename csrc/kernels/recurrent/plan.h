// How a recurrence is shared among threads.
//
// A group is some examples of one instance, which go through all steps together. Groups need
// nothing of each other, but each reads all the weights at every step. So the hidden units may also
// be cut into parts, whose threads read only their own weights and meet after every step.
#pragma once

#include "kernels/recurrent/problem.h"
#include "runtime/machine.h"
#include "runtime/range.h"

namespace jax_mkl::recurrent {

// More examples than this gain nothing from sharing a pass over the weights.
inline constexpr int64_t kLargestGroup = 96;

enum class Direction { kForward, kBackward };

struct Plan {
  int64_t threads = 1;
  int64_t groups = 1;  // Of each instance.
  Pieces parts;        // If there are several, every part of every group has a thread.
};

// The numbers by which the attribute "prefer" asks for one way of sharing.
inline constexpr auto kByExamples = Preference::kFirstOwnKernel;
inline constexpr auto kByUnits = static_cast<Preference>(static_cast<int64_t>(kByExamples) + 1);

// The problem must have a state that is not empty.
Plan MakePlan(const Problem& problem, Direction direction, const Machine& machine, int threads,
              Preference preference);

}  // namespace jax_mkl::recurrent
