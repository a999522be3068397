// The epilogue on one vector, for *.simd.cc files.
#pragma once

#include "kernels/conv/problem.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::conv {
namespace {

template <class T>
class Finisher {
 public:
  JAX_MKL_INLINE Finisher(const Problem& problem, const Buffers& buffers)
      : bias_(static_cast<const T*>(buffers.bias)),
        residual_(static_cast<const T*>(buffers.residual)),
        result_(static_cast<T*>(buffers.result)),
        kind_(problem.activation.kind),
        clamp_(problem.activation) {}

  JAX_MKL_INLINE simd::F32 Bias(int64_t channel, int count) const {
    return bias_ ? simd::Load(bias_ + channel, count) : simd::F32{};
  }

  JAX_MKL_INLINE void Prefetch(int64_t offset) const {
    simd::Prefetch(result_, offset * sizeof(T));
  }

  // `sums` includes the bias. `offset` counts the result's elements.
  JAX_MKL_INLINE void Store(simd::F32 sums, int64_t offset, int count) const {
    if (residual_) sums += simd::Load(residual_ + offset, count);
    const bool clamps = kind_ == Activation::Kind::kClamp;
    sums = __builtin_expect(clamps, true) ? clamp_(sums) : simd::NamedValue(kind_, sums);
    simd::Store(result_ + offset, sums, count);
  }

 private:
  const T *bias_, *residual_;
  T* result_;
  Activation::Kind kind_;
  simd::ClampFunction clamp_;
};

}  // namespace
}  // namespace jax_mkl::conv
