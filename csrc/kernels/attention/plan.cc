#include "kernels/attention/plan.h"

#include <cstdlib>

namespace jax_mkl::attention {
namespace {

constexpr double kLeastWorkPerThread = 1 << 18;

// The fewest parts of each head that keep the threads nearly equally busy.
int64_t EvenParts(int64_t heads, int64_t threads) {
  int64_t parts = 1;
  while (heads * parts * 8 < RoundUp(heads * parts, threads) * 7) ++parts;
  return parts;
}
int64_t Env(const char* n, int64_t d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}

}  // namespace

Plan::Plan(const Problem& problem, const Machine& machine, Threads available, bool parts_are_free)
    : heads(problem.heads()) {
  const Sequences& query = problem.query;
  (void)machine;
  const int64_t most_rows = Env("AR", 96), most_keys = Env("AK", 128);
  blocks = Pieces({0, query.length}, most_rows / query.group, query.group == 1 ? 6 : 1);
  rows = std::min(blocks.length, query.length) * query.group;
  tiles = Pieces({0, problem.key.length}, most_keys, gemm::kLineColumns);

  // Packing a key takes as long as multiplying it by a few rows.
  const double work = 1.0 * heads * (query.length * query.group + 8) * problem.key.length *
                      (query.size + problem.value.size);
  threads = available.AtMost(static_cast<int64_t>(std::min(work / kLeastWorkPerThread, 1e6)) + 1);
  const int64_t most_tasks = threads.count() == 1 ? 1 : threads.count() * kTasksPerThread;
  const int64_t spare = parts_are_free ? most_tasks / 2 / std::max<int64_t>(heads, 1) : 1;
  parts = std::min(std::max(EvenParts(heads, threads.count()), spare), blocks.count);
  tasks = std::min(items(), most_tasks);
}

}  // namespace jax_mkl::attention
