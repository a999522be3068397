#include "gemm/schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/threads.h"

namespace jax_mkl::gemm {

Schedule::Schedule(std::span<const int64_t> weights, int64_t length, int threads,
                   double least_work) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0) * length;
  const double each = std::clamp<double>(total / threads / least_work, 1, kTasksPerThread);
  const int64_t tasks = threads * static_cast<int64_t>(each);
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
