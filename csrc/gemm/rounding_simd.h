// From floats to bytes, several vectors at a time, for *.simd.cc files.
#pragma once

#include <array>

#include "runtime/simd.h"

namespace jax_mkl::gemm {
namespace {

using namespace simd;

// Calls body(offset, count, std::array<F32, kVectors>{}) over [0, size). Four vectors of floats
// make one of bytes. Only a lone vector may have a `count` of fewer than all lanes.
template <class Body>
JAX_MKL_INLINE void ForVectorGroups(int64_t size, const Body& body) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) body(at, kLanes, std::array<F32, 4>{});
  if (at == size) return;
  if (size & 2 * kLanes) body(at, kLanes, std::array<F32, 2>{}), at += 2 * kLanes;
  if (size & kLanes) body(at, kLanes, std::array<F32, 1>{}), at += kLanes;
  if (at < size) body(at, static_cast<int>(size) & (kLanes - 1), std::array<F32, 1>{});
}

// Calls body(vector, its offset in the group).
template <size_t kVectors, class Body>
JAX_MKL_INLINE void ForEach(std::array<F32, kVectors>& group, const Body& body) {
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) body(group[v], v * kLanes);
}

// Stores round(y / scale) + zero, which saturates. NaN gives `zero`.
class Rounder {
 public:
  // `y` is first clamped to `low` and `high`.
  JAX_MKL_INLINE Rounder(DType dtype, float scale, int32_t zero, float low, float high)
      : per_unit_(Splat(1 / scale)),
        zero_(static_cast<uint8_t>(zero) + U8{}),
        sign_(dtype == DType::kI8 ? U8{} + 0x80 : U8{}),
        unsigned_zero_((I16)((U16)(zero_ ^ sign_) & 0xff)) {
    // One clamp serves both those bounds and the range of a byte.
    const F32 least = Splat<float>((dtype == DType::kI8) * -128 - zero);
    low_ = Limit(low * per_unit_, least, least + 255.0f);
    high_ = Limit(high * per_unit_, least, least + 255.0f);
    lowest_ = RoundToSaturatedBytes(low_, low_, low_, low_, unsigned_zero_);
    highest_ = RoundToSaturatedBytes(high_, high_, high_, high_, unsigned_zero_);
  }

  JAX_MKL_INLINE F32 InUnits(F32 y) const { return y * per_unit_; }

  // For `y` in units.
  template <size_t kVectors>
  JAX_MKL_INLINE void Store(uint8_t* to, std::array<F32, kVectors> y, int count) const {
    ForEach(y, [&](F32& v, int) JAX_MKL_INLINE_LAMBDA { v = Limit(v, low_, high_); });
    const U8 bytes = RoundToBytes(y[0], y[1 % kVectors], y[2 % kVectors], y[3 % kVectors]);
    Write<kVectors>(to, bytes + zero_, count);
  }

  // The same for lanes that are known to fit int32. They are clamped as bytes, four times as fast.
  template <size_t kVectors>
  JAX_MKL_INLINE void StoreModest(uint8_t* to, std::array<F32, kVectors> y, int count) const {
    const U8 bytes = RoundToSaturatedBytes(y[0], y[1 % kVectors], y[2 % kVectors], y[3 % kVectors],
                                           unsigned_zero_);
    Write<kVectors>(to, Clamp(bytes, lowest_, highest_) ^ sign_, count);
  }

 private:
  template <size_t kVectors>
  JAX_MKL_INLINE static void Write(uint8_t* to, U8 bytes, int count) {
    if constexpr (kVectors == 1) {
      StoreRaw<uint8_t>(to, LoadRaw<uint8_t>(&bytes, kLanes), count);
    } else {
      std::memcpy(to, &bytes, kVectors * kLanes);
    }
  }

  F32 per_unit_, low_, high_;
  U8 zero_, sign_;
  I16 unsigned_zero_;
  U8 lowest_, highest_;  // Unsigned too.
};

}  // namespace
}  // namespace jax_mkl::gemm
