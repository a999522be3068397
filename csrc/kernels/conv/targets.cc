// The three convolution targets: describe the problem, get its plan, run it on each instance.
#include <algorithm>
#include <cstring>

#include "kernels/conv/epilogue.h"
#include "kernels/conv/indirect.h"
#include "kernels/conv/kernel.h"
#include "kernels/conv/narrow.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::conv {
namespace {

// Waking a thread takes about as long as this many multiplications.
constexpr double kMultiplicationsPerThread = 2 << 20;

struct Plan {
  Problem problem;
  std::unique_ptr<Kernel> kernel;  // Null for an empty problem.
  // Threads share out either the instances or the work of each one.
  int across_instances = 1, within_instance = 1;
};

int UsefulThreads(const Problem& problem, const Threads& threads, int64_t instances) {
  const int64_t images = instances * problem.batch;
  // Thin groups leave most of a vector idle.
  const int64_t lanes = std::max<int64_t>(problem.output_channels(), 16);
  const double multiplications = static_cast<double>(images * problem.output_pixels()) *
                                 problem.taps() * std::max<int64_t>(problem.inputs, 2) * lanes;
  const int64_t elements = images * (problem.input_pixels() * problem.input_channels() +
                                     problem.output_pixels() * problem.output_channels()) +
                           instances * problem.filter_size();
  const double by_arithmetic =
      std::min<double>(multiplications / kMultiplicationsPerThread, threads.count());
  return std::max(threads.ForBytes(elements * 2).count(), static_cast<int>(by_arithmetic));
}

// The first kernel that takes the problem. The method says which are worth asking.
std::unique_ptr<Kernel> PlanKernel(const Problem& problem, const Threads& threads) {
  std::unique_ptr<Kernel> kernel;
  const auto ask = [&](bool wanted, auto plan) {
    if (!kernel && wanted) kernel = plan(problem, threads);
  };
  const bool onednn = problem.method == Method::kOneDnn;
  ask(problem.method == Method::kWinograd, PlanWinograd);
  // These two beat oneDNN, but only with some instruction sets and thread counts.
  ask(onednn, PlanNarrow);
  ask(onednn || problem.method == Method::kMatmul, PlanIndirect);
  ask(onednn, PlanOneDnn);
  ask(problem.method == Method::kChannelwise || (onednn && problem.groups > 1), PlanChannelwise);
  ask(true, PlanMatmul);
  return kernel;
}

std::shared_ptr<const Plan> PlanOf(const Call& call, Direction direction) {
  return call.Plan<Plan>([&] {
    Plan plan{ParseProblem(call, direction), nullptr};
    const Problem& problem = plan.problem;
    if (problem.empty) return plan;
    const int for_all = UsefulThreads(problem, call.threads, problem.instances);
    const int for_one = UsefulThreads(problem, call.threads, 1);
    const double busy = 1.0 * problem.instances / CeilDiv(problem.instances, for_all);
    if (busy >= 0.8 * for_one) {
      plan.across_instances = static_cast<int>(std::min<int64_t>(for_all, problem.instances));
    } else {
      plan.within_instance = for_one;
    }
    plan.kernel = PlanKernel(problem, call.threads.AtMost(plan.within_instance));
    return plan;
  });
}

// The product is zero, but the epilogue and the bias's gradient need not be.
void RunEmpty(const Call& call, const Problem& problem) {
  for (const Array& result : call.results) {
    if (result.size() > 0) std::memset(result.data, 0, result.bytes());
  }
  const bool filter_grad = problem.direction == Direction::kFilterGrad;
  const Array& activations = filter_grad ? call.Operand(1) : call.Result(0);
  if (activations.size() == 0) return;
  const int64_t channels = activations.dims.back();
  const int64_t pixels = activations.size() / channels / problem.instances;
  const Scratch zeros(channels * sizeof(float));
  std::fill_n(zeros.get<float>(), channels, 0.0f);
  for (int64_t instance = 0; instance < problem.instances; ++instance) {
    const Buffers buffers = BuffersOf(call, problem, instance);
    if (!filter_grad) {
      Finish(problem, buffers, {zeros.get<float>(), 0, {0, pixels}, {0, channels}});
    } else if (problem.has_bias) {
      JAX_MKL_DISPATCH(EpilogueLoops, SumPixels)
      (problem.dtype, buffers.factor, pixels, channels, buffers.bias_grad);
    }
  }
}

template <Direction kDirection>
void Run(Call& call) {
  const auto plan = PlanOf(call, kDirection);
  if (!plan->kernel) return RunEmpty(call, plan->problem);
  const Scratch scratch(plan->kernel->scratch_bytes(), plan->across_instances);
  const Threads within = call.threads.AtMost(plan->within_instance);
  call.threads.AtMost(plan->across_instances)
      .For(plan->problem.instances, [&](int64_t instance, int worker) {
        plan->kernel->Run(within, BuffersOf(call, plan->problem, instance), scratch.get(worker));
        if (!plan->kernel->CanariesIntact(scratch.get(worker))) NoteStrayWrite();
      });
}

template <Direction kDirection>
std::string Describe(Call& call) {
  const auto plan = PlanOf(call, kDirection);
  return plan->kernel ? plan->kernel->name() : LoopsName();
}

template <Direction kDirection>
constexpr Target TargetNamed(std::string_view name) {
  return {name, Run<kDirection>, Describe<kDirection>};
}

constexpr Target kForward = TargetNamed<Direction::kForward>("jax_mkl_conv");
constexpr Target kInputGrad = TargetNamed<Direction::kInputGrad>("jax_mkl_conv_input_grad");
constexpr Target kFilterGrad = TargetNamed<Direction::kFilterGrad>("jax_mkl_conv_filter_grad");
const Registration<kForward> forward;
const Registration<kInputGrad> input_grad;
const Registration<kFilterGrad> filter_grad;

}  // namespace
}  // namespace jax_mkl::conv
