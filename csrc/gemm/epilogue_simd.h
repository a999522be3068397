// The epilogue on one vector of floats, for *.simd.cc files.
#pragma once

#include "gemm/epilogue.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::gemm {
namespace {

using namespace simd;

// Inlined, the GELU of transformers takes a quarter less time than as a call for each vector.
template <class Result, bool kExactGelu = false>
class Finisher {
 public:
  JAX_MKL_INLINE explicit Finisher(const Epilogue& epilogue)
      : bias_(static_cast<const Result*>(epilogue.bias)),
        residual_(static_cast<const Result*>(epilogue.residual)),
        result_(static_cast<Result*>(epilogue.result)),
        kind_(epilogue.activation.kind),
        low_(Splat(epilogue.activation.low)),
        high_(Splat(epilogue.activation.high)) {}

  JAX_MKL_INLINE F32 Bias(int64_t column, int count) const {
    return bias_ ? Load(bias_ + column, count) : F32{};
  }

  JAX_MKL_INLINE void Prefetch(int64_t offset) const {
    simd::Prefetch(result_, offset * sizeof(Result));
  }

  // `y` includes the bias. `offset` counts the result's elements.
  JAX_MKL_INLINE void Store(F32 y, int64_t offset, int count) const {
    if (residual_) y += Load(residual_ + offset, count);
    if constexpr (kExactGelu) {
      y = y * NormalAt(y).cumulative;
    } else if (kind_ != Activation::Kind::kClamp) [[unlikely]] {
      y = NamedValue(kind_, y);
    }
    simd::Store(result_ + offset, Limit(y, low_, high_), count);
  }

 private:
  const Result *bias_, *residual_;
  Result* result_;
  Activation::Kind kind_;
  F32 low_, high_;
};

}  // namespace
}  // namespace jax_mkl::gemm
