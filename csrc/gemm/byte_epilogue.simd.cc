// The epilogue for sums of products of bytes. A thin layer spends as long here as on its products.
#include "gemm/epilogue.h"
#include "gemm/rounding_simd.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::gemm {
namespace {

// With kPlain there is no residual, and the activation is a clamp.
template <class Result, bool kPlain>
[[gnu::noinline]] void FinishRows(const Epilogue epilogue, const Sums sums) {
  const Quantization& numbers = epilogue.quantization;
  const Activation activation = epilogue.activation;
  const Rounder rounder(epilogue.dtype, numbers.result_scale, numbers.result_zero, activation.low,
                        activation.high);
  const F32 low = Splat(activation.low), high = Splat(activation.high);
  const float* const scales = numbers.column_scales + sums.columns.begin;
  const float* const bias = static_cast<const float*>(epilogue.bias) + sums.columns.begin;
  const F32 sum_scale = Splat(numbers.sum_scale), residual_scale = Splat(numbers.residual_scale);

  const auto add_residual = [&](auto& y, int64_t offset, int count) JAX_MKL_INLINE_LAMBDA {
    const auto add = [&]<class T>(T) JAX_MKL_INLINE_LAMBDA {
      ForEach(y, [&](F32& v, int at) JAX_MKL_INLINE_LAMBDA {
        const auto term = Load(static_cast<const T*>(epilogue.residual) + offset + at, count);
        if constexpr (std::is_integral_v<T>) {
          v = MultiplyAdd(ToFloat(term - numbers.residual_zero), residual_scale, v);
        } else {
          v += term;
        }
      });
    };
    if (epilogue.residual_dtype == DType::kU8) return add(uint8_t{});
    epilogue.residual_dtype == DType::kI8 ? add(int8_t{}) : add(float{});
  };

  const int32_t* from = static_cast<const int32_t*>(sums.data);
  for (int64_t row = 0; row < sums.rows; ++row, from += sums.stride) {
    const int64_t offset =
        sums.result_offset + (sums.places ? sums.places[row] : row) * sums.result_stride;
    Result* const to = static_cast<Result*>(epilogue.result) + offset;
    ForVectorGroups(sums.columns.size(), [&](int64_t at, int count, auto y) JAX_MKL_INLINE_LAMBDA {
      ForEach(y, [&](F32& v, int more) JAX_MKL_INLINE_LAMBDA {
        v = MultiplyAdd(ToFloat(Load(from + at + more, count)),
                        Load(scales + at + more, count) * sum_scale, Load(bias + at + more, count));
      });
      if (!kPlain && epilogue.residual) add_residual(y, offset + at, count);
      if (!kPlain && !activation.is_clamp()) {
        ForEach(y, [&](F32& v, int) JAX_MKL_INLINE_LAMBDA { v = NamedValue(activation.kind, v); });
      }
      if constexpr (std::is_integral_v<Result>) {
        rounder.Store(to + at, y, count);
      } else {
        ForEach(y, [&](F32& v, int more) JAX_MKL_INLINE_LAMBDA {
          Store(to + at + more, Limit(v, low, high), count);
        });
      }
    });
  }
}

}  // namespace

template <Isa kTarget>
void ByteEpilogueLoops<kTarget>::Finish(const Epilogue& epilogue, const Sums& sums) {
  const bool plain = !epilogue.residual && epilogue.activation.is_clamp();
  const auto finish = !IsByte(epilogue.dtype) ? FinishRows<float, false>
                      : plain                 ? FinishRows<uint8_t, true>
                                              : FinishRows<uint8_t, false>;
  const Quantization& numbers = epilogue.quantization;
  if (!numbers.example_scales) return finish(epilogue, sums);

  const int64_t first = sums.result_offset / sums.result_stride, each = numbers.example_rows;
  Epilogue own = epilogue;
  Sums some = sums;
  for (int64_t row = first, example = first / each; row < first + sums.rows; ++example) {
    own.quantization.sum_scale = numbers.example_scales[example];
    if (sums.places) return finish(own, sums);
    some.rows = std::min((example + 1) * each, first + sums.rows) - row;
    finish(own, some);
    row += some.rows;
    some.data = static_cast<const int32_t*>(some.data) + some.rows * sums.stride;
    some.result_offset += some.rows * sums.result_stride;
  }
}

template <Isa kTarget>
void ByteEpilogueLoops<kTarget>::AddMultiple(const uint32_t* row, uint32_t factor, int64_t size,
                                             uint32_t* to) {
  ForVectors(size, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    const U32 term = LoadRaw<uint32_t>(row + at, count) * factor;
    StoreRaw<uint32_t>(to + at, LoadRaw<uint32_t>(to + at, count) + term, count);
  });
}

template struct ByteEpilogueLoops<kIsa>;

}  // namespace jax_mkl::gemm
