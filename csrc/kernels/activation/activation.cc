// The activation target: (x) -> (f(x)), or (x, factor) -> (factor * f'(x)).
#include "kernels/activation/loops.h"
#include "runtime/checks.h"
#include "runtime/target.h"

namespace jax_mkl::activation {
namespace {

constexpr int64_t kTaskSize = 16 << 10;

class Activate {
 public:
  explicit Activate(Call& call) : call_(call), x_(call.Operand(0)) {
    const bool has_factor = call.operands.size() > 1;
    call.RequireCounts(1 + has_factor, 1);
    Require(IsFloat(x_.dtype), "expected float32, bfloat16 or float16, got ", x_);
    pass_ = {x_.dtype, ParseActivation(call), x_.data,
             has_factor ? DataLike("the factor", call.Operand(1), x_) : nullptr,
             DataLike("the result", call.Result(0), x_)};
  }

  std::string Name() const { return LoopsName(); }

  void Run() const {
    const int64_t size = x_.size();
    call_.threads.ForBytes(4 * x_.bytes()).For(CeilDiv(size, kTaskSize), [&](int64_t task, int) {
      JAX_MKL_DISPATCH(Loops, Run)(pass_, Range::Piece(size, kTaskSize, task));
    });
  }

 private:
  const Call& call_;
  const Array& x_;
  Pass pass_;
};

constexpr Target kActivation = TargetOf<Activate>("jax_mkl_activation");
const Registration<kActivation> registration;

}  // namespace
}  // namespace jax_mkl::activation
