#include "kernels/recurrent/steps.h"

#include <deque>

#include "gemm/pack.h"
#include "kernels/recurrent/lockstep.h"
#include "kernels/recurrent/weights.h"

namespace jax_mkl::recurrent {
namespace {

class Steps {
 public:
  Steps(const Problem& problem, Direction direction, const Plan& plan, const Threads& threads,
        const std::function<void(const Row&)>& cell)
      : problem_(problem),
        plan_(plan),
        threads_(threads.AtMost(plan.threads)),
        cell_(cell),
        forward_(direction == Direction::kForward),
        weights_(problem, direction, plan.parts, threads),
        rows_(CeilDiv(problem.batch, plan.groups)),
        factor_stride_(gemm::SkewedStride(weights_.depth())),
        state_stride_(RoundUp(problem.hidden, gemm::kLineColumns)),
        product_stride_(gemm::SkewedStride(weights_.Columns(0) + kMostLanes)),
        carried_(2 * rows_ * (factor_stride_ + state_stride_) * sizeof(float), threads_.count()),
        products_(rows_ * product_stride_ * sizeof(float), threads_.count()) {}

  void Run() const {
    const int64_t groups = problem_.instances * plan_.groups, parts = plan_.parts.count;
    const int64_t phases = problem_.steps + 1;
    if (parts == 1) {
      return threads_.For(groups, [&](int64_t group, int worker) {
        for (int64_t phase = 0; phase < phases; ++phase) Phase(group, phase, 0, worker, worker);
      });
    }
    std::deque<Lockstep> teams;
    for (int64_t group = 0; group < groups; ++group) teams.emplace_back(phases, parts);
    threads_.For(groups * parts, [&](int64_t task, int worker) {
      const int64_t group = task / parts;
      teams[group].Join(task % parts, [&](int64_t phase, int64_t part) {
        Phase(group, phase, part, group, worker);
      });
    });
  }

 private:
  // `slot` is where the group keeps what it carries from phase to phase.
  void Phase(int64_t group, int64_t phase, int64_t part, int64_t slot, int worker) const {
    const Problem& problem = problem_;
    const int64_t instance = group / plan_.groups;
    const Range members = Range::Part(problem.batch, plan_.groups, group % plan_.groups);
    const int64_t first = instance * problem.batch + members.begin;
    const int64_t step = forward_ ? phase - 1 : problem.steps - 1 - phase;
    const uint8_t* mask = problem.mask.as<uint8_t>();

    // Other parts may still be reading one factor while this one writes the next.
    float* factors = carried_.get<float>(slot);
    const float* factor = factors + phase % 2 * rows_ * factor_stride_;
    float* next_factor = factors + (phase + 1) % 2 * rows_ * factor_stride_;
    float* states = factors + 2 * rows_ * factor_stride_;
    float* product = products_.get<float>(worker);

    // Backward, the product finishes the step before this phase's.
    int64_t multiplied[kLargestGroup], count = 0;
    for (int64_t row = 0; phase > 0 && row < members.size(); ++row) {
      if (mask[problem.Position(first + row, forward_ ? step : step + 1)])
        multiplied[count++] = row;
    }
    weights_.Multiply(instance, part, std::span(multiplied, count), factor, factor_stride_, product,
                      product_stride_, phase % 2);

    const Range units = plan_.parts[part];
    const int64_t gate_stride = weights_.GateStride(part);
    for (int64_t row = 0, next = 0; row < members.size(); ++row) {
      const bool has_product = next < count && multiplied[next] == row;
      next += has_product;
      const int64_t position = step < 0 ? 0 : problem.Position(first + row, step);
      cell_({.instance = instance,
             .example = first + row,
             .units = units,
             .step = step,
             .position = position,
             .live = step >= 0 && mask[position],
             .product = has_product ? product + row * product_stride_ : nullptr,
             .gate_stride = gate_stride,
             .factor = factor + row * factor_stride_,
             .next_factor = next_factor + row * factor_stride_,
             .h = states + 2 * row * state_stride_,
             .c = states + (2 * row + 1) * state_stride_});
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  Threads threads_;
  const std::function<void(const Row&)>& cell_;
  bool forward_;
  Weights weights_;
  int64_t rows_, factor_stride_, state_stride_, product_stride_;
  Scratch carried_, products_;
};

}  // namespace

void RunSteps(const Problem& problem, Direction direction, const Plan& plan, const Threads& threads,
              const std::function<void(const Row&)>& cell) {
  Steps(problem, direction, plan, threads, cell).Run();
}

}  // namespace jax_mkl::recurrent
