#include "gemm/epilogue_simd.h"

namespace jax_mkl::gemm {
namespace {

template <class Sum, class Result, class Residual>
void FinishRows(const Epilogue& epilogue, const Sums sums) {
  const Finisher<Result, Residual> finisher(epilogue);
  const Quantization numbers = epilogue.quantization;
  for (int64_t row = 0; row < sums.rows; ++row) {
    const Sum* from = static_cast<const Sum*>(sums.data) + row * sums.stride;
    const int64_t offset =
        sums.result_offset + (sums.places ? sums.places[row] : row) * sums.result_stride;
    ForVectors(sums.columns.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const int64_t column = sums.columns.begin + at;
      F32 y = finisher.Bias(column, count);
      if constexpr (std::is_integral_v<Sum>) {
        const F32 scale = Load(numbers.column_scales + column, count) * numbers.sum_scale;
        y += ToFloat(Load(from + at, count)) * scale;
      } else {
        y += Load(from + at, count);
      }
      finisher.Prefetch(offset + at + sums.ahead);
      finisher.Store(y, offset + at, count);
    });
  }
}

template <class Result>
auto QuantizedFinisher(const Epilogue& epilogue) {
  const DType residual = epilogue.residual ? epilogue.residual_dtype : DType::kF32;
  if (residual == DType::kI8) return FinishRows<int32_t, Result, int8_t>;
  if (residual == DType::kU8) return FinishRows<int32_t, Result, uint8_t>;
  return FinishRows<int32_t, Result, float>;
}

}  // namespace

template <Isa kTarget>
void EpilogueLoops<kTarget>::Finish(const Epilogue& epilogue, const Sums& sums) {
  if (IsByte(epilogue.dtype)) return QuantizedFinisher<uint8_t>(epilogue)(epilogue, sums);
  if (epilogue.quantization.column_scales)
    return QuantizedFinisher<float>(epilogue)(epilogue, sums);
  WithFloatType(epilogue.dtype, [&]<class T>(T) { FinishRows<float, T, T>(epilogue, sums); });
}

template struct EpilogueLoops<kIsa>;

}  // namespace jax_mkl::gemm
