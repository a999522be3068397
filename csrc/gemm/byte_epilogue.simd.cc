// The epilogue for sums of products of bytes. A thin layer spends as long here as on its products.
#include "gemm/epilogue.h"
#include "gemm/rounding_simd.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::gemm {
namespace {

JAX_MKL_INLINE int64_t RowOffset(const Sums& sums, int64_t row) {
  return sums.result_offset + (sums.places ? sums.places[row] : row) * sums.result_stride;
}

// For bytes with no residual and no activation but a clamp, where all scales fold into one.
[[gnu::noinline]] void FinishPlainBytes(const Epilogue& epilogue, float sum_scale,
                                        const Sums sums) {
  constexpr int64_t kMostColumns = 512;
  const Quantization& numbers = epilogue.quantization;
  const Rounder rounder(epilogue.dtype, numbers.result_scale, numbers.result_zero,
                        epilogue.activation.low, epilogue.activation.high);
  for (int64_t first = 0; first < sums.columns.size(); first += kMostColumns) {
    const int64_t columns = std::min(kMostColumns, sums.columns.size() - first);
    F32 scales[kMostColumns / kLanes], biases[kMostColumns / kLanes];
    I32 modest = Splat(-1);
    ForVectors(columns, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const int64_t column = sums.columns.begin + first + at;
      const F32 scale = rounder.InUnits(Load(numbers.column_scales + column, count) * sum_scale);
      const F32 bias =
          rounder.InUnits(Load(static_cast<const float*>(epilogue.bias) + column, count));
      // Then any sum gives a value that fits int32. NaN fails both tests.
      modest &= (scale * scale <= 0.25f) & (bias * bias <= 0x1p58f);
      scales[at / kLanes] = scale, biases[at / kLanes] = bias;
    });
    uint8_t* const result = static_cast<uint8_t*>(epilogue.result) + first;
    const auto finish = [&]<bool kModest>() JAX_MKL_INLINE_LAMBDA {
      const int32_t* from = static_cast<const int32_t*>(sums.data) + first;
      for (int64_t row = 0; row < sums.rows; ++row, from += sums.stride) {
        uint8_t* const to = result + RowOffset(sums, row);
        ForVectorGroups(columns, [&](int64_t at, int count, auto y) JAX_MKL_INLINE_LAMBDA {
          ForEach(y, [&](F32& v, int more) JAX_MKL_INLINE_LAMBDA {
            v = MultiplyAdd(ToFloat(Load(from + at + more, count)),
                            Load(reinterpret_cast<const float*>(scales) + at + more),
                            Load(reinterpret_cast<const float*>(biases) + at + more));
          });
          kModest ? rounder.StoreModest(to + at, y, count) : rounder.Store(to + at, y, count);
        });
      }
    };
    Any(~modest) ? finish.template operator()<false>() : finish.template operator()<true>();
  }
}

// Row r has the scale sum_scales[r * scale_step].
template <class Result>
[[gnu::noinline]] void FinishRows(const Epilogue epilogue, const float* sum_scales,
                                  int64_t scale_step, const Sums sums) {
  const Quantization& numbers = epilogue.quantization;
  const Activation activation = epilogue.activation;
  const Rounder rounder(epilogue.dtype, numbers.result_scale, numbers.result_zero, activation.low,
                        activation.high);
  const F32 low = Splat(activation.low), high = Splat(activation.high);
  const float* const scales = numbers.column_scales + sums.columns.begin;
  const float* const bias = static_cast<const float*>(epilogue.bias) + sums.columns.begin;
  const F32 residual_scale = Splat(numbers.residual_scale);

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
    const int64_t offset = RowOffset(sums, row);
    const F32 sum_scale = Splat(sum_scales[row * scale_step]);
    Result* const to = static_cast<Result*>(epilogue.result) + offset;
    ForVectorGroups(sums.columns.size(), [&](int64_t at, int count, auto y) JAX_MKL_INLINE_LAMBDA {
      ForEach(y, [&](F32& v, int more) JAX_MKL_INLINE_LAMBDA {
        v = MultiplyAdd(ToFloat(Load(from + at + more, count)),
                        Load(scales + at + more, count) * sum_scale, Load(bias + at + more, count));
      });
      if (epilogue.residual) add_residual(y, offset + at, count);
      if (!activation.is_clamp()) {
        ForEach(y, [&](F32& v, int) JAX_MKL_INLINE_LAMBDA { v = NamedValue(activation.kind, v); });
      }
      if constexpr (std::is_integral_v<Result>) {
        ForEach(y, [&](F32& v, int) JAX_MKL_INLINE_LAMBDA { v = rounder.InUnits(v); });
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
  const bool bytes = IsByte(epilogue.dtype);
  const auto finish = [&](const float* scale, const Sums& some) {
    if (!bytes) return FinishRows<float>(epilogue, scale, 0, some);
    if (epilogue.residual || !epilogue.activation.is_clamp()) {
      return FinishRows<uint8_t>(epilogue, scale, 0, some);
    }
    FinishPlainBytes(epilogue, *scale, some);
  };
  const Quantization& numbers = epilogue.quantization;
  if (!numbers.example_scales) return finish(&numbers.sum_scale, sums);

  const int64_t first = sums.result_offset / sums.result_stride, each = numbers.example_rows;
  if (sums.places) return finish(numbers.example_scales + first / each, sums);
  if (each == 1 && !bytes)
    return FinishRows<float>(epilogue, numbers.example_scales + first, 1, sums);
  Sums some = sums;
  for (int64_t row = first, example = first / each; row < first + sums.rows; ++example) {
    some.rows = std::min((example + 1) * each, first + sums.rows) - row;
    finish(numbers.example_scales + example, some);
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
