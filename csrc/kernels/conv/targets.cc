// The five convolution targets: parse the problem, get its plan, run it on each instance.
#include <cstring>

#include "kernels/conv/parse.h"
#include "kernels/conv/plan.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::conv {
namespace {

class Convolution {
 public:
  explicit Convolution(Call& call)
      : call_(call), plan_(call.Plan<Plan>([&] {
          return PlanProblem(ParseProblem(call), ThisMachine(), call.threads);
        })) {}

  std::string Name() const {
    return plan_->kernels.empty() ? LoopsName() : plan_->kernels[0]->outline().name;
  }

  void Run() const {
    const Problem& problem = plan_->problem;
    // With nothing to multiply, no kernel writes the filter's gradient.
    for (const Array& result : call_.results) {
      const bool unwritten =
          problem.filter_grad() && (problem.instances == 0 || problem.inputs == 0);
      if (unwritten && result.size() > 0) std::memset(result.data, 0, result.bytes());
    }
    const Threads threads = call_.threads.ForBytes(plan_->work_in_bytes);
    const Threads within = threads.AtMost(plan_->within_instance);
    for (const Planned& kernel : plan_->kernels) {
      const Scratch scratch(kernel->scratch_bytes(), plan_->across_instances);
      threads.AtMost(plan_->across_instances)
          .For(problem.instances, [&](int64_t instance, int worker) {
            kernel->RunAndCheck(within, BuffersOf(call_, problem, instance), scratch.get(worker));
          });
    }
  }

 private:
  const Call& call_;
  std::shared_ptr<const Plan> plan_;
};

constexpr Target kForward = TargetOf<Convolution>("jax_mkl_conv");
constexpr Target kInputGrad = TargetOf<Convolution>("jax_mkl_conv_input_grad");
constexpr Target kFilterGrad = TargetOf<Convolution>("jax_mkl_conv_filter_grad");
constexpr Target kPacked = TargetOf<Convolution>("jax_mkl_packed_conv");
constexpr Target kQuantized = TargetOf<Convolution>("jax_mkl_quantized_conv");
const Registration<kForward> forward;
const Registration<kInputGrad> input_grad;
const Registration<kFilterGrad> filter_grad;
const Registration<kPacked> packed;
const Registration<kQuantized> quantized;

}  // namespace
}  // namespace jax_mkl::conv
