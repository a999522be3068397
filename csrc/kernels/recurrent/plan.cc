#include "kernels/recurrent/plan.h"

#include <limits>

#include "gemm/blocking.h"

namespace jax_mkl::recurrent {
namespace {

// In cycles: to wake a thread; for the threads of a group to meet; and for one of them to read a
// line that another has written.
constexpr double kWake = 60'000, kMeeting = 600, kSharedLine = 12;
// What the gates of one vector of units take.
constexpr double kGateCycles = 60;
// Weights beyond the second-level cache add a cycle for this many bytes.
constexpr double kBytesPerCycle = 32;

double Cycles(const Problem& problem, Direction direction, const Machine& machine,
              const Plan& plan) {
  const int64_t rows = CeilDiv(problem.batch, plan.groups);
  const int64_t units = std::min(plan.parts.length, problem.hidden);
  const bool forward = direction == Direction::kForward;
  const int64_t columns = forward ? problem.gates * units : units;
  const double depth = forward ? problem.hidden : problem.width();
  double step = gemm::ProductCycles(machine, {rows, columns}, depth, 1) +
                kGateCycles * rows * CeilDiv(units, machine.lanes()) +
                std::max(depth * columns * sizeof(float) - machine.l2_bytes, 0.0) / kBytesPerCycle;
  if (plan.parts.count > 1) {
    step += kMeeting + kSharedLine * (rows * depth / gemm::kLineColumns + 4 * plan.parts.count);
  }
  const int64_t turns = CeilDiv(problem.instances * plan.groups * plan.parts.count, plan.threads);
  return turns * step * problem.steps + (plan.threads > 1 ? kWake : 0);
}

}  // namespace

Plan MakePlan(const Problem& problem, Direction direction, const Machine& machine, int threads,
              Preference preference) {
  const int64_t fewest_groups = CeilDiv(problem.batch, kLargestGroup);
  // Parts are whole cache lines, so that no two threads write to one.
  const auto cut = [&](int64_t count) {
    const int64_t most = RoundUp(CeilDiv(problem.hidden, count), gemm::kLineColumns);
    return Pieces({0, problem.hidden}, most, gemm::kLineColumns);
  };
  Plan best{1, fewest_groups, cut(1)};
  double least = Cycles(problem, direction, machine, best);
  const auto consider = [&](const Plan& plan, bool is_asked_for) {
    const double cycles = is_asked_for ? 0 : Cycles(problem, direction, machine, plan);
    if (cycles < least) best = plan, least = cycles;
  };
  const int64_t even_groups = RoundUp(fewest_groups, CeilDiv(threads, problem.instances));
  consider({threads, std::min(even_groups, problem.batch), cut(1)}, preference == kByExamples);
  for (int64_t count = 2; count * fewest_groups <= threads / problem.instances; ++count) {
    const Pieces parts = cut(count);
    if (parts.count != count) continue;
    const int64_t groups = std::min(threads / problem.instances / count, problem.batch);
    consider({problem.instances * groups * count, groups, parts}, preference == kByUnits);
  }
  return best;
}

}  // namespace jax_mkl::recurrent
