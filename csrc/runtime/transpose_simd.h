// A square of vectors, transposed in registers. For *.simd.cc files.
#pragma once

#include <array>

#include "runtime/simd.h"

namespace jax_mkl::simd {
namespace {

JAX_MKL_INLINE void Transpose(std::array<F32, kLanes>& square) {
  const I32 lower = (Iota() >> 1) + (Iota() & 1) * kLanes, upper = lower + kLanes / 2;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    const std::array<F32, kLanes> before = square;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      square[2 * i] = Permute(before[i], before[i + kLanes / 2], lower);
      square[2 * i + 1] = Permute(before[i], before[i + kLanes / 2], upper);
    }
  }
}

}  // namespace
}  // namespace jax_mkl::simd
