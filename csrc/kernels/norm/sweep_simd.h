// Streaming through contiguous elements, and reducing them.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/simd.h"

namespace jax_mkl::simd {
namespace {

// Into the second-level cache. `index` may lie past the array, so the address is an integer.
template <class T>
JAX_MKL_INLINE void Prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

template <int kDistance, int... kLane>
JAX_MKL_INLINE F32 SwapLanes(F32 v, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class Combine>
JAX_MKL_INLINE float FoldLanes(F32 v, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    const F32 swapped = SwapLanes<kDistance>(v, std::make_integer_sequence<int, kLanes>());
    return FoldLanes<kDistance / 2>(combine(v, swapped), combine);
  }
}

// Each of the kCount sums over [0, size) of terms(offset, count), which gives kCount vectors.
template <size_t kCount, class Terms>
JAX_MKL_INLINE std::array<float, kCount> Sums(int64_t size, const Terms& terms) {
  // Long sums go in stretches, so that no term is added to a total that dwarfs it.
  constexpr int64_t kStretch = 128 * kLanes;
  std::array<F32, kCount> totals{};
  const int64_t whole = size & -kLanes;
  for (int64_t offset = 0; offset < whole;) {
    std::array<F32, kCount> stretch{};
    for (const int64_t end = std::min(whole, offset + kStretch); offset < end; offset += kLanes) {
      const std::array<F32, kCount> next = terms(offset, kLanes);
      for (size_t sum = 0; sum < kCount; ++sum) stretch[sum] += next[sum];
    }
    for (size_t sum = 0; sum < kCount; ++sum) totals[sum] += stretch[sum];
  }
  if (const int rest = size & (kLanes - 1)) {
    const std::array<F32, kCount> last = terms(whole, rest);
    for (size_t sum = 0; sum < kCount; ++sum) totals[sum] += Iota() < rest ? last[sum] : F32{};
  }
  std::array<float, kCount> sums;
  for (size_t sum = 0; sum < kCount; ++sum) {
    sums[sum] = FoldLanes(totals[sum], [](F32 a, F32 b) JAX_MKL_INLINE_LAMBDA { return a + b; });
  }
  return sums;
}

}  // namespace
}  // namespace jax_mkl::simd
