#include "runtime/activation.h"

#include "runtime/errors.h"

namespace jax_mkl {

Activation ParseActivation(const Call& call) {
  using Kind = Activation::Kind;
  const auto kind = static_cast<Kind>(call.Int("activation", 0, static_cast<int>(Kind::kSigmoid)));
  const auto bounds = call.Floats("clamp", 2);
  Require(bounds[0] <= bounds[1], "attribute clamp must have low <= high, got ", bounds[0], " and ",
          bounds[1]);
  if (kind != Kind::kClamp) return {kind};
  return {kind, static_cast<float>(bounds[0]), static_cast<float>(bounds[1])};
}

}  // namespace jax_mkl
