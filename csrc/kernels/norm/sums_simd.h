// Sums over contiguous elements.
#pragma once

#include <algorithm>
#include <array>

#include "runtime/simd.h"

namespace jax_mkl::simd {
namespace {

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
