#include "kernels/add/loops.h"

#include <limits>
#include <utility>

#include "runtime/simd.h"

namespace jax_mkl::add {
namespace {

using namespace simd;

constexpr int64_t kLookahead = 4096;

template <class T>
void AddFloats(const Options& options, const Tile& tile) {
  const F32 low = Splat(static_cast<float>(options.low));
  const F32 high = Splat(static_cast<float>(options.high));
  const Writer writer{options.streams, kLookahead};
  const bool repeats_y = tile.y.column_stride == 0;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* x = static_cast<const T*>(tile.x.data) + row * tile.x.row_stride;
    const T* y = static_cast<const T*>(tile.y.data) + row * tile.y.row_stride;
    T* sum = static_cast<T*>(tile.sum) + row * tile.columns;
    const F32 first_y = repeats_y ? Splat(Load(y, 1)[0]) : F32{};
    ForVectors(tile.columns, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 total = Load(x + i, count) + (repeats_y ? first_y : Load(y + i, count));
      writer.Put(sum + i, Clamp(total, low, high), count);
    });
  }
  writer.Finish();
}

template <class T>
T Saturated(double bound) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    if (bound <= static_cast<double>(Limits::min())) return Limits::min();
    if (bound >= static_cast<double>(Limits::max())) return Limits::max();
  }
  return static_cast<T>(bound);
}

// Integers, which wrap round before the clamp, and float64. The compiler vectorises these.
template <class T>
void AddExactly(const Options& options, const Tile& tile) {
  const T low = Saturated<T>(options.low), high = Saturated<T>(options.high);
  const auto add = [low, high](T a, T b) JAX_MKL_INLINE_LAMBDA {
    if constexpr (std::is_integral_v<T>) {
      using Bits = std::make_unsigned_t<T>;
      return Clamp(static_cast<T>(static_cast<Bits>(a) + static_cast<Bits>(b)), low, high);
    } else {
      return Clamp(a + b, low, high);
    }
  };
  const int64_t columns = tile.columns;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* x = static_cast<const T*>(tile.x.data) + row * tile.x.row_stride;
    const T* y = static_cast<const T*>(tile.y.data) + row * tile.y.row_stride;
    T* sum = static_cast<T*>(tile.sum) + row * columns;
    if (tile.y.column_stride == 0) {
      const T repeated = *y;
      for (int64_t i = 0; i < columns; ++i) sum[i] = add(x[i], repeated);
    } else {
      for (int64_t i = 0; i < columns; ++i) sum[i] = add(x[i], y[i]);
    }
  }
}

}  // namespace

template <Isa kFor>
void Loops<kFor>::Add(const Options& options, Tile tile) {
  // Both repeat only in a row of one element.
  if (tile.x.column_stride == 0) std::swap(tile.x, tile.y);
  switch (options.dtype) {
    case DType::kF64:
      return AddExactly<double>(options, tile);
    case DType::kI8:
      return AddExactly<int8_t>(options, tile);
    case DType::kU8:
      return AddExactly<uint8_t>(options, tile);
    case DType::kI16:
      return AddExactly<int16_t>(options, tile);
    case DType::kU16:
      return AddExactly<uint16_t>(options, tile);
    case DType::kI32:
      return AddExactly<int32_t>(options, tile);
    case DType::kU32:
      return AddExactly<uint32_t>(options, tile);
    case DType::kI64:
      return AddExactly<int64_t>(options, tile);
    case DType::kU64:
      return AddExactly<uint64_t>(options, tile);
    default:
      WithFloatType(options.dtype, [&]<class T>(T) { AddFloats<T>(options, tile); });
  }
}

template struct Loops<simd::kIsa>;

}  // namespace jax_mkl::add
