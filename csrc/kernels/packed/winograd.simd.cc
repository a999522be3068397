#include "kernels/packed/winograd.h"

#include "kernels/winograd/algebra_simd.h"

namespace jax_mkl::packed {
namespace {

using namespace simd;
using winograd::AlongBothAxes;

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
