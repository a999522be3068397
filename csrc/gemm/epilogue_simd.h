// The epilogue on one vector, for *.simd.cc files.
#pragma once

#include "gemm/epilogue.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::gemm {
namespace {

using namespace simd;

// Results of either byte type are written as uint8_t.
template <class Result, class Residual = Result>
class Finisher {
 public:
  JAX_MKL_INLINE explicit Finisher(const Epilogue& epilogue)
      : bias_(static_cast<const BiasType*>(epilogue.bias)),
        residual_(static_cast<const Residual*>(epilogue.residual)),
        result_(static_cast<Result*>(epilogue.result)),
        kind_(epilogue.activation.kind),
        numbers_(epilogue.quantization),
        low_(Splat(epilogue.activation.low)),
        high_(Splat(epilogue.activation.high)) {
    if constexpr (kRounds) {
      // One clamp serves both the activation and the range of a byte.
      per_unit_ = 1 / numbers_.result_scale;
      const F32 least = Splat<float>((epilogue.dtype == DType::kI8) * -128 - numbers_.result_zero);
      low_ = Limit(low_ * per_unit_, least, least + 255.0f);
      high_ = Limit(high_ * per_unit_, least, least + 255.0f);
    }
  }

  JAX_MKL_INLINE F32 Bias(int64_t column, int count) const {
    return bias_ ? Load(bias_ + column, count) : F32{};
  }

  JAX_MKL_INLINE void Prefetch(int64_t offset) const {
    simd::Prefetch(result_, offset * sizeof(Result));
  }

  // `y` includes the bias. `offset` counts the result's elements.
  JAX_MKL_INLINE void Store(F32 y, int64_t offset, int count) const {
    if constexpr (std::is_integral_v<Residual>) {
      const I32 units = Load(residual_ + offset, count) - numbers_.residual_zero;
      y += ToFloat(units) * numbers_.residual_scale;
    } else if (residual_) {
      y += Load(residual_ + offset, count);
    }
    if (kind_ != Activation::Kind::kClamp) [[unlikely]] {
      y = NamedValue(kind_, y);
    }
    if constexpr (kRounds) {
      // Floats of this size are spaced 1 apart, so the sum's low byte is the rounded value.
      constexpr float kRounder = 0x1.8p23f;
      y = Limit(y * per_unit_, low_, high_);
      const I32 rounded = y == y ? (I32)(y + kRounder) : I32{};
      simd::Store(result_ + offset, rounded + numbers_.result_zero, count);
    } else {
      simd::Store(result_ + offset, Limit(y, low_, high_), count);
    }
  }

 private:
  static constexpr bool kRounds = std::is_integral_v<Result>;
  using BiasType = std::conditional_t<kRounds, float, Result>;

  const BiasType* bias_;
  const Residual* residual_;
  Result* result_;
  Activation::Kind kind_;
  Quantization numbers_;
  F32 low_, high_;
  float per_unit_ = 1;
};

}  // namespace
}  // namespace jax_mkl::gemm
