#include "kernels/packed/winograd.h"

#include "runtime/simd.h"

namespace jax_mkl::packed {
namespace {

using namespace simd;

// Applies a transform of `kFrom` values into `kTo` along both axes of a square.
template <int kFrom, int kTo, class Read, class Transform, class Write>
JAX_MKL_INLINE void AlongBothAxes(const Read& read, const Transform& transform,
                                  const Write& write) {
  std::array<F32, kTo> rows[kFrom];
#pragma GCC unroll 4
  for (int row = 0; row < kFrom; ++row) {
    rows[row] =
        transform([&](int column) JAX_MKL_INLINE_LAMBDA { return read(row * kFrom + column); });
  }
#pragma GCC unroll 4
  for (int column = 0; column < kTo; ++column) {
    const auto values = transform([&](int row) JAX_MKL_INLINE_LAMBDA { return rows[row][column]; });
#pragma GCC unroll 4
    for (int row = 0; row < kTo; ++row) write(row * kTo + column, values[row]);
  }
}

}  // namespace

template <Isa kTarget>
void WinogradLoops<kTarget>::TransformWeights(const float* from, int64_t steps, float* to) {
  const int64_t stride = steps * kBlockOutputs;
  for (int64_t at = 0; at < stride; at += kLanes) {
    AlongBothAxes<3, 4>([=](int tap) { return Load(from + tap * stride + at); },
                        [](const auto& g) {
                          const F32 ends = g(0) + g(2);
                          return std::array{g(0), (ends + g(1)) * 0.5f, (ends - g(1)) * 0.5f, g(2)};
                        },
                        [=](int point, F32 value) { Store(to + point * stride + at, value); });
  }
}

template <Isa kTarget>
void WinogradLoops<kTarget>::TransformInput(const float* const* pixels, int64_t channels, float* to,
                                            int64_t stride) {
  for (int64_t at = 0; at < channels; at += kLanes) {
    AlongBothAxes<4, 4>([=](int pixel) { return Load(pixels[pixel] + at); },
                        [](const auto& d) {
                          return std::array{d(0) - d(2), d(1) + d(2), d(2) - d(1), d(1) - d(3)};
                        },
                        [=](int point, F32 value) { Store(to + point * stride + at, value); });
  }
}

template <Isa kTarget>
bool WinogradLoops<kTarget>::TransformSums(const float* from, int64_t stride, int64_t channels,
                                           float* const* pixels) {
  F32 poison{};
  for (int64_t at = 0; at < channels; at += kLanes) {
    AlongBothAxes<4, 2>(
        [=](int point) { return Load(from + point * stride + at); },
        [](const auto& m) { return std::array{m(0) + m(1) + m(2), m(1) - m(2) - m(3)}; },
        [&](int pixel, F32 value) {
          poison += value * 0.0f;
          Store(pixels[pixel] + at, value);
        });
  }
  return !Any(poison != poison);
}

template struct WinogradLoops<kIsa>;

}  // namespace jax_mkl::packed
