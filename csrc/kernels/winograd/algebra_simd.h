// The transforms along one axis, for *.simd.cc files. Each takes a function from an index to a
// vector. With y = A'((G g) * (B' d)), the filter's gradient is G'((A dy) * (B' d)).
//
// Polynomials are evaluated at 0, ±kNear, ±kFar and infinity. These points have half the error of
// the usual ±1 and ±2, and their powers are exact in float32.
#pragma once

#include <array>

#include "runtime/simd.h"

namespace jax_mkl::winograd {
namespace {

using simd::F32;

// Applies a transform of `kFrom` values into `kTo` along both axes of a square.
template <int kFrom, int kTo, class Read, class Transform, class Write>
JAX_MKL_INLINE void AlongBothAxes(const Read& read, const Transform& transform,
                                  const Write& write) {
  std::array<F32, kTo> rows[kFrom];
#pragma GCC unroll 6
  for (int row = 0; row < kFrom; ++row) {
    rows[row] =
        transform([&](int column) JAX_MKL_INLINE_LAMBDA { return read(row * kFrom + column); });
  }
#pragma GCC unroll 6
  for (int column = 0; column < kTo; ++column) {
    const auto values = transform([&](int row) JAX_MKL_INLINE_LAMBDA { return rows[row][column]; });
#pragma GCC unroll 6
    for (int row = 0; row < kTo; ++row) write(row * kTo + column, values[row]);
  }
}

constexpr float kNear = 0.6875f, kNear2 = kNear * kNear, kNear3 = kNear2 * kNear;
constexpr float kFar = 1.5f, kFar2 = kFar * kFar, kFar3 = kFar2 * kFar;
// The denominators of Lagrange's polynomials, inverted.
constexpr float kZeroScale = 1 / (kNear2 * kFar2);
constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
constexpr float kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));

// B'
constexpr auto kFromPatch = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 d0 = at(0), d1 = at(1), d2 = at(2), d3 = at(3), d4 = at(4), d5 = at(5);
  const F32 near_even = d4 - kFar2 * d2, near_odd = d3 - kFar2 * d1;
  const F32 far_even = d4 - kNear2 * d2, far_odd = d3 - kNear2 * d1;
  return std::array{d4 - (kNear2 + kFar2) * d2 + kNear2 * kFar2 * d0,
                    near_even + kNear * near_odd,
                    near_even - kNear * near_odd,
                    far_even + kFar * far_odd,
                    far_even - kFar * far_odd,
                    d5 - (kNear2 + kFar2) * d3 + kNear2 * kFar2 * d1};
};

// G
constexpr auto kFromFilter = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 g0 = at(0), g1 = at(1), g2 = at(2);
  const F32 near_even = kNearScale * g0 + kNearScale * kNear2 * g2;
  const F32 far_even = kFarScale * g0 + kFarScale * kFar2 * g2;
  return std::array{kZeroScale * g0,
                    near_even + kNearScale * kNear * g1,
                    near_even - kNearScale * kNear * g1,
                    far_even + kFarScale * kFar * g1,
                    far_even - kFarScale * kFar * g1,
                    g2};
};

// G'
constexpr auto kToFilter = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 m1 = at(1), m2 = at(2), m3 = at(3), m4 = at(4);
  const F32 near_sum = m1 + m2, far_sum = m3 + m4;
  return std::array{kZeroScale * at(0) + kNearScale * near_sum + kFarScale * far_sum,
                    kNearScale * kNear * (m1 - m2) + kFarScale * kFar * (m3 - m4),
                    at(5) + kNearScale * kNear2 * near_sum + kFarScale * kFar2 * far_sum};
};

// A
constexpr auto kFromTile = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 y0 = at(0), y1 = at(1), y2 = at(2), y3 = at(3);
  const F32 near_even = y0 + kNear2 * y2, near_odd = y1 + kNear2 * y3;
  const F32 far_even = y0 + kFar2 * y2, far_odd = y1 + kFar2 * y3;
  return std::array{y0,
                    near_even + kNear * near_odd,
                    near_even - kNear * near_odd,
                    far_even + kFar * far_odd,
                    far_even - kFar * far_odd,
                    y3};
};

// A'
constexpr auto kToTile = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 m1 = at(1), m2 = at(2), m3 = at(3), m4 = at(4);
  const F32 near_sum = m1 + m2, near_difference = m1 - m2;
  const F32 far_sum = m3 + m4, far_difference = m3 - m4;
  return std::array{at(0) + near_sum + far_sum, kNear * near_difference + kFar * far_difference,
                    kNear2 * near_sum + kFar2 * far_sum,
                    at(5) + kNear3 * near_difference + kFar3 * far_difference};
};

}  // namespace
}  // namespace jax_mkl::winograd
