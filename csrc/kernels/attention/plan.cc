#include "kernels/attention/plan.h"

#include <numeric>

namespace jax_mkl::attention {
namespace {

constexpr double kLeastWorkPerThread = 1 << 18;
// These are enough that each sum, each packed key and each row's peak serves many multiplications.
constexpr int64_t kMostRows = 96, kFewestKeys = 64, kMostKeys = 512;

// The fewest parts of each head that keep the threads nearly equally busy.
int64_t EvenParts(int64_t heads, int64_t threads) {
  int64_t parts = 1;
  while (heads * parts * 8 < RoundUp(heads * parts, threads) * 7) ++parts;
  return parts;
}

}  // namespace

Plan::Plan(const Problem& problem, const Machine& machine, Threads available, bool parts_are_free)
    : heads(problem.heads()) {
  const Sequences& query = problem.query;
  const int tile_rows = gemm::MostRows(machine.isa, gemm::MostVectors(machine.isa));
  // A block multiplies all keys that any of its rows sees, which wastes less if it is short.
  const bool is_ragged = problem.hides() && problem.key.length < 12 * kMostRows / query.group;
  blocks = Pieces({0, query.length}, kMostRows / (1 + is_ragged) / query.group,
                  tile_rows / std::gcd<int64_t>(tile_rows, query.group));
  rows = std::min(blocks.length, query.length) * query.group;
  // A tile of scores, of keys or of values takes a part of the second-level cache.
  const int64_t widest = std::max({kMostRows, query.size, problem.value.size});
  const int64_t fitting = gemm::Blocking(machine).stream_size / widest;
  tiles = Pieces({0, problem.key.length}, std::clamp(fitting, kFewestKeys, kMostKeys),
                 gemm::kLineColumns);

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
