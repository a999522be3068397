#include "gemm/schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/threads.h"

namespace jax_mkl::gemm {
namespace {

// Up to `most` tasks for each thread, and at least half as many, that cut no block if any such do.
int64_t TasksOfWholeBlocks(int64_t blocks, int threads, int64_t most) {
  for (int64_t each = most; 2 * each >= most; --each) {
    if (blocks % (threads * each) == 0) return each;
  }
  return most;
}

}  // namespace

Schedule::Schedule(std::span<const int64_t> weights, int64_t length, int threads,
                   double least_work) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0) * length;
  auto each =
      static_cast<int64_t>(std::clamp<double>(total / threads / least_work, 1, kTasksPerThread));
  // A short block's time goes to reading its weights, which each of its pieces would do again.
  if (total <= least_work * weights.size()) {
    each = TasksOfWholeBlocks(std::ssize(weights), threads, each);
  }
  const int64_t tasks = threads * each;
  // Beginning a block has a cost of its own, which a sliver of it does not repay.
  const double sliver = total / tasks / 32;
  int64_t block = 0, begin = 0;
  double before_block = 0;
  for (int64_t task = 1; task <= tasks; ++task) {
    while (block < std::ssize(weights)) {
      const double weight = weights[block], wanted = total * task / tasks - before_block;
      const bool whole = task == tasks || wanted + sliver >= weight * length;
      const int64_t end = whole ? length : wanted < sliver ? 0 : std::llround(wanted / weight);
      if (end > begin) pieces_.push_back({block, {begin, end}, weight * (end - begin)});
      begin = std::max(begin, end);
      if (begin < length) break;
      before_block += weight * length;
      begin = 0;
      ++block;
    }
    starts_.push_back(pieces_.size());
  }
}

}  // namespace jax_mkl::gemm
