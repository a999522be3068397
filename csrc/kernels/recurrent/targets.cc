// The recurrence of an LSTM or a GRU over whole sequences, and its gradient. The operands and the
// workspace are described in jax_mkl/ops/recurrent/formulas.py.
#include "kernels/recurrent/steps.h"
#include "runtime/errors.h"
#include "runtime/target.h"

namespace jax_mkl::recurrent {
namespace {

class Recurrence {
 public:
  std::string Name() const {
    return LoopsName() + (!is_empty() && MadePlan().parts.count > 1 ? ", by units" : "");
  }

 protected:
  // `from_end` counts the operands from w on.
  Recurrence(Call& call, Direction direction, int64_t from_end, bool packed = false)
      : problem_(call, call.Operand(1),
                 call.Operand(std::max<int64_t>(std::ssize(call.operands) - from_end, 0)), packed),
        call_(call),
        direction_(direction) {}

  void Run(const std::function<void(const Row&)>& cell) const {
    if (!is_empty()) RunSteps(problem_, direction_, MadePlan(), call_.threads, cell);
  }

  const Problem problem_;

 private:
  bool is_empty() const { return !problem_.instances || !problem_.batch || !problem_.hidden; }
  Plan MadePlan() const {
    return MakePlan(problem_, direction_, ThisMachine(), call_.threads.count(), call_.preference());
  }

  const Call& call_;
  Direction direction_;
};

// (projected, mask, *state, w, bias) -> (y, *state, [cell states], [gates, extra, previous])
class Forward : public Recurrence {
 public:
  explicit Forward(Call& call, bool packed = false)
      : Recurrence(call, Direction::kForward, 2, packed) {
    const Problem& p = problem_;
    const bool workspace = call.Flag("workspace");
    call.RequireCounts(4 + p.states, 1 + p.states + p.cell_states + 3 * workspace);
    arrays_.projected = p.Sequence("the input", call.Operand(0), p.dtype, p.width());
    arrays_.bias = p.Bias(call.operands.back());
    const Array* result = call.results.data();
    arrays_.y = p.Sequence("y", *result++, p.dtype, p.hidden);
    for (int64_t i = 0; i < p.states; ++i) {
      arrays_.first[i] = p.State("the first state", call.Operand(2 + i));
      arrays_.last[i] = p.State("the last state", *result++);
    }
    if (p.cell_states) {
      arrays_.cell_states = p.Sequence("the cell states", *result++, p.dtype, p.hidden);
    }
    if (!workspace) return;
    arrays_.gates = static_cast<float*>(p.Sequence("gates", result[0], DType::kF32, p.width()));
    arrays_.extra = static_cast<float*>(p.Sequence("extra", result[1], DType::kF32, p.hidden));
    arrays_.previous = p.Sequence("previous", result[2], p.dtype, p.hidden);
  }

  void Run() const {
    const auto cell = JAX_MKL_DISPATCH(CellLoops, Forward);
    Recurrence::Run([&](const Row& row) { cell(problem_, arrays_, row); });
  }

 private:
  ForwardArrays arrays_;
};

struct PackedForward : Forward {
  explicit PackedForward(Call& call) : Forward(call, true) {}
};

// (gates, mask, extra, previous, dy, *dstate, [dcell states], w) -> (*drives, *dstate)
class Backward : public Recurrence {
 public:
  explicit Backward(Call& call) : Recurrence(call, Direction::kBackward, 1) {
    const Problem& p = problem_;
    const int64_t drives = p.cell == Cell::kLstm ? 1 : 2;
    call.RequireCounts(6 + p.states + p.cell_states, drives + p.states);
    const Array* operand = call.operands.data();
    arrays_.gates = static_cast<float*>(p.Sequence("gates", operand[0], DType::kF32, p.width()));
    arrays_.extra = static_cast<float*>(p.Sequence("extra", operand[2], DType::kF32, p.hidden));
    arrays_.previous = p.Sequence("previous", operand[3], p.dtype, p.hidden);
    arrays_.dy = p.Sequence("dy", operand[4], p.dtype, p.hidden);
    for (int64_t i = 0; i < p.states; ++i) {
      arrays_.dlast[i] = p.State("the last state's cotangent", operand[5 + i]);
      arrays_.dfirst[i] = p.State("the first state's cotangent", call.Result(drives + i));
    }
    if (p.cell_states) {
      arrays_.dcell_states =
          p.Sequence("the cell states' cotangent", operand[7], p.dtype, p.hidden);
    }
    for (int64_t i = 0; i < drives; ++i) {
      arrays_.drives[i] = p.Sequence("a drive", call.Result(i), p.dtype, p.width());
    }
  }

  void Run() const {
    const auto cell = JAX_MKL_DISPATCH(CellLoops, Backward);
    Recurrence::Run([&](const Row& row) { cell(problem_, arrays_, row); });
  }

 private:
  BackwardArrays arrays_;
};

constexpr Target kForward = TargetOf<Forward>("jax_mkl_recurrence");
constexpr Target kPacked = TargetOf<PackedForward>("jax_mkl_packed_recurrence");
constexpr Target kBackward = TargetOf<Backward>("jax_mkl_recurrence_backward");
const Registration<kForward> forward;
const Registration<kPacked> packed;
const Registration<kBackward> backward;

}  // namespace
}  // namespace jax_mkl::recurrent
