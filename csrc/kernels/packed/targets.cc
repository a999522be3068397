// The two targets that read packed weights: one in float32, and one in bytes.
#include "kernels/packed/task.h"
#include "kernels/packed/winograd.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::packed {
namespace {

template <bool kQuantized>
class Convolution {
 public:
  explicit Convolution(Call& call)
      : call_(call),
        plan_(call.Plan<Plan>([&] { return Plan(ParseProblem(call, kQuantized), call.threads); })) {
  }

  std::string Name() const {
    if (SuitsWinograd(plan_->problem, plan_->threads)) return "winograd_" + LoopsName();
    return "packed_" + LoopsName() +
           (plan_->arithmetic == Arithmetic::kBytesWithVnni ? "_vnni" : "");
  }

  void Run() const {
    const Problem& problem = plan_->problem;
    if (problem.instances == 0 || TryWinograd()) return;
    const bool stages = kQuantized && problem.has_products &&
                        (problem.x_dtype == DType::kI8 || problem.inputs % kStepBytes != 0);
    const Scratch staged(stages ? problem.batch * problem.x.size() * kStepBytes : 0,
                         problem.instances);
    if (stages) Stage(staged);

    const Threads threads = call_.threads.AtMost(plan_->threads);
    const Scratch workspaces(sizeof(Workspace), threads.count());
    const int64_t per_instance = plan_->tasks() / problem.instances;
    threads.For(plan_->tasks(), [&](int64_t task, int worker) {
      Operands operands = OperandsOf(call_, problem, task / per_instance);
      if (stages) operands.x = staged.get(task / per_instance);
      RunTask(*plan_, operands, task % per_instance, *workspaces.get<Workspace>(worker));
    });
  }

 private:
  bool TryWinograd() const {
    const Problem& problem = plan_->problem;
    const Threads threads = call_.threads.AtMost(plan_->threads);
    bool done = SuitsWinograd(problem, threads.count());
    for (int64_t instance = 0; done && instance < problem.instances; ++instance) {
      done = RunWinograd(problem, OperandsOf(call_, problem, instance), threads);
    }
    return done;
  }

  void Stage(const Scratch& staged) const {
    const Problem& problem = plan_->problem;
    const Threads threads = call_.threads.ForBytes(call_.Operand(0).bytes());
    const int64_t parts = CeilDiv(threads.count(), problem.instances);
    const int64_t groups = problem.batch * problem.x.pixels * problem.groups;
    threads.For(problem.instances * parts, [&](int64_t task, int) {
      JAX_MKL_DISPATCH(Loops, Stage)
      (problem, OperandsOf(call_, problem, task / parts), Range::Part(groups, parts, task % parts),
       staged.get(task / parts));
    });
  }

  const Call& call_;
  std::shared_ptr<const Plan> plan_;
};

constexpr Target kPacked = TargetOf<Convolution<false>>("jax_mkl_packed_conv");
constexpr Target kQuantized = TargetOf<Convolution<true>>("jax_mkl_quantized_conv");
const Registration<kPacked> packed;
const Registration<kQuantized> quantized;

}  // namespace
}  // namespace jax_mkl::packed
