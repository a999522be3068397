// (query, key, value, what is optional) -> (result, workspace), with a running softmax over tiles.
#include "kernels/attention/block.h"
#include "runtime/errors.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::attention {
namespace {

class ForwardWorker {
 public:
  ForwardWorker(const Problem& problem, const Plan& plan, Arena& arena)
      : problem_(problem),
        plan_(plan),
        block_(problem, plan, arena),
        values_(problem.value, plan, false, arena),
        sums_(arena.Take(plan.rows, problem.value.size)) {}

  void Run(Head head, int64_t part, std::optional<Head> next_head) {
    block_.BeginHead(head);
    values_.Restart(head);
    for (int64_t index = part; index < plan_.blocks.count; index += plan_.parts) {
      block_.Begin(plan_.blocks[index]);
      block_.FetchAhead(index + plan_.parts, next_head, {&problem_.query}, 2);
      Attend();
      Finish(plan_.blocks[index]);
    }
  }

 private:
  void Attend() {
    bool has_sums = false;
    block_.ForKeys(
        [&](int64_t tile) { return std::isfinite(values_.Magnitude(tile)); },
        [&](Range keys, bool hidden) {
          block_.MultiplyByKeys(block_.queries, block_.key_columns, keys, hidden, block_.scores);
          JAX_MKL_DISPATCH(Loops, Exponentiate)(problem_, block_.rows, keys, block_.scores,
                                                has_sums ? sums_ : Matrix{});
          block_.SumOverKeys(block_.scores, values_, keys, sums_, std::exchange(has_sums, true));
        });
  }

  void Finish(Range positions) {
    JAX_MKL_DISPATCH(Loops, Normalize)(problem_, block_.rows, sums_);
    Store(sums_, problem_.result.View(block_.head, positions));
    block_.ForStatistics([](const Row& row, float* statistics) {
      statistics[0] = row.peak;
      statistics[1] = row.share;
    });
  }

  const Problem& problem_;
  const Plan& plan_;
  Block block_;
  Panels values_;
  Matrix sums_;
};

class Forward {
 public:
  explicit Forward(Call& call)
      : problem_(call, 0, call.Result(0), call.Result(1)),
        plan_(problem_, ThisMachine(), call.threads, true) {
    Require(call.results.size() == 2, "expected 2 results, got ", call.results.size());
  }

  std::string Name() const { return LoopsName(); }

  void Run() const {
    if (plan_.tasks == 0) return;
    const Scratch scratch(BytesOf<ForwardWorker>(problem_, plan_), plan_.threads.count());
    const auto head_of = [&](int64_t item) {
      return Head{item / plan_.parts / problem_.key.heads, item / plan_.parts % problem_.key.heads};
    };
    plan_.threads.For(plan_.tasks, [&](int64_t task, int thread) {
      Arena arena(scratch.get<float>(thread));
      ForwardWorker worker(problem_, plan_, arena);
      const Range items = Range::Part(plan_.items(), plan_.tasks, task);
      for (int64_t item = items.begin; item < items.end; ++item) {
        worker.Run(head_of(item), item % plan_.parts,
                   item + 1 < items.end ? std::optional(head_of(item + 1)) : std::nullopt);
      }
    });
  }

 private:
  Problem problem_;
  Plan plan_;
};

constexpr Target kForward = TargetOf<Forward>("jax_mkl_attention");
const Registration<kForward> forward;

}  // namespace
}  // namespace jax_mkl::attention
