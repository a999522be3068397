// Threads of XLA's pool that help with one parallel loop, and wait a moment for the next.
#pragma once

#include <functional>

#include "runtime/threads.h"

namespace jax_mkl {

struct Job {
  using Recruit = std::function<void()>;

  const Threads::Schedule& schedule;
  // Those beyond `worth_waking` are woken only if the job closely follows another.
  int workers, worth_waking;
  // Takes a worker's number, and must not throw. It calls `recruit` before each task, which brings
  // in helpers as cores fall free. A helper may come twice, and must then find nothing to do.
  std::function<void(int, const Recruit& recruit)> work;
};

// The caller is worker 0. It may itself be a pool thread, and every other pool thread may be such a
// caller too. So it waits only for helpers that have begun, and must do all that they do not take.
void RunOnTeam(const Job& job);

// How many threads the process can run at once. Jobs that run side by side share these evenly, and
// helpers wait only on those that are left. This also reads JAX_MKL_SPIN, and may throw.
void SetUsableCores(int cores);

// How many threads are queued to help, helping, or waiting for the next loop.
int CountHelpers();

}  // namespace jax_mkl
