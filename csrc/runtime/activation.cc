#include "runtime/activation.h"

#include "runtime/checks.h"

namespace jax_mkl {

Activation ParseActivation(const Call& call) {
  using Kind = Activation::Kind;
  const auto kind =
      static_cast<Kind>(call.Int("activation", 0, static_cast<int>(Kind::kExactGelu)));
  const auto bounds = ParseClamp(call);
  if (kind != Kind::kClamp) return {kind};
  return {kind, static_cast<float>(bounds[0]), static_cast<float>(bounds[1])};
}

}  // namespace jax_mkl
