// Pooling by oneDNN, where it has a fast kernel that can be made exact.
#pragma once

#include <vector>

#include "kernels/pool/loops.h"
#include "runtime/onednn.h"

namespace jax_mkl::pool {

// The problem cut into pieces that fit in cache, so that checking a piece for the values that
// oneDNN gets wrong, and clamping its result, cost no further pass over memory.
struct ForwardPlan {
  // A stretch of the outermost spatial axis, or all of it.
  struct Band {
    Range inputs, outputs;
    size_t primitive;
  };

  int64_t images_per_piece = 1;  // Above 1 only with a single band.
  std::vector<Band> bands;       // Empty where oneDNN has no such kernel.
  std::vector<Primitive> primitives;
  Primitive last_images;  // For a last piece with fewer images.
};

// Whether oneDNN can be right, and is either asked for or likely to be faster. These are cheap
// tests, which spare the other problems a look-up in the plan cache.
bool OneDnnSuitsForward(const Problem& problem, bool with_workspace, Preference preference);
bool OneDnnSuitsBackward(const Problem& problem, int threads, Preference preference);

ForwardPlan PlanForward(const Problem& problem, bool with_workspace);
void RunForward(const ForwardPlan& plan, const Problem& problem, const Buffers& buffers,
                Bounds bounds, const Threads& threads);

// Empty where oneDNN has no fast kernel that may run.
Primitive PlanBackward(const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::pool
