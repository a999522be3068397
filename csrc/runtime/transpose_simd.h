// A square of vectors, transposed in registers. For *.simd.cc files.
#pragma once

#include <array>
#include <utility>

#include "runtime/simd.h"

namespace jax_mkl::simd {
namespace {

// Processors shuffle cheaply within each quad of lanes, and whole quads.
constexpr int kQuads = kLanes / 4;

// In each quad, the first (kHalf = 0) or the last two lanes of `a` and `b` in turn.
template <int kHalf, int... kLane>
JAX_MKL_INLINE F32 ZipInQuads(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(
      a, b, (kLane % 2 * kLanes + kLane / 4 * 4 + 2 * kHalf + kLane % 4 / 2)...);
}

// The even (kOdd = 0) or the odd quads of `a` followed by `b`.
template <int kOdd, int... kLane>
JAX_MKL_INLINE F32 UnzipQuads(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kLane / 4 * 8 + 4 * kOdd + kLane % 4)...);
}

JAX_MKL_INLINE void Transpose(std::array<F32, kLanes>& square) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  // Each 4x4 block where it lies.
#pragma GCC unroll 4
  for (int row = 0; row < kLanes; row += 4) {
    F32* rows = &square[row];
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
      const F32 a = rows[0], b = rows[1], c = rows[2], d = rows[3];
      rows[0] = ZipInQuads<0>(a, c, kAll);
      rows[1] = ZipInQuads<1>(a, c, kAll);
      rows[2] = ZipInQuads<0>(b, d, kAll);
      rows[3] = ZipInQuads<1>(b, d, kAll);
    }
  }
  // Then the square of blocks.
#pragma GCC unroll 2
  for (int round = 1; round < kQuads; round *= 2) {
    const std::array<F32, kLanes> before = square;
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const int row = i / 4 * 8 + i % 4;
      square[i] = UnzipQuads<0>(before[row], before[row + 4], kAll);
      square[i + kLanes / 2] = UnzipQuads<1>(before[row], before[row + 4], kAll);
    }
  }
}

}  // namespace
}  // namespace jax_mkl::simd
