// The activation that a kernel applies last. activation_simd.h computes it.
#pragma once

#include <limits>

#include "runtime/call.h"

namespace jax_mkl {

// The default, a clamp to the whole line, is no activation.
struct Activation {
  // In the order of the table in jax_mkl/core/activation.py.
  enum class Kind {
    kClamp,
    kLeakyRelu,
    kElu,
    kGelu,
    kSilu,
    kHardSwish,
    kTanh,
    kSigmoid,
    kExactGelu
  };
  static constexpr float kUnbounded = std::numeric_limits<float>::infinity();

  Kind kind = Kind::kClamp;
  float low = -kUnbounded;
  float high = kUnbounded;

  bool is_clamp() const { return kind == Kind::kClamp; }
  explicit operator bool() const { return !is_clamp() || low > -kUnbounded || high < kUnbounded; }
};

// Reads and checks the attributes "activation" and "clamp".
Activation ParseActivation(const Call& call);

}  // namespace jax_mkl
