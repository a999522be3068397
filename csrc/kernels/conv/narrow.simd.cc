#include "kernels/conv/narrow.h"

#include <algorithm>

#include "kernels/conv/epilogue_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

// The sums of kRun pixels, from `first` on in one row of the result.
template <int kRun>
[[gnu::noinline]] void SumRun(const NarrowPlan& plan, const float* source, const float* filter,
                              int64_t row, int64_t first, F32* done) {
  constexpr int kSpan = kRun + kNarrowTaps - 1;
  const auto& [depth, height, width] = plan.axes;
  const int64_t channels = plan.problem.source_channels();
  const int64_t at_height = row % height.output, at_depth = row / height.output % depth.output;
  const int64_t image = row / height.output / depth.output, start = first - width.padding;
  const Range depths = depth.TapsInside(at_depth), heights = height.TapsInside(at_height);
  const Range inside{std::max<int64_t>(-start, 0), std::min<int64_t>(width.input - start, kSpan)};
  // The input's gradient reads the window backwards.
  const int64_t tap_step = (plan.problem.forward() ? 1 : -1) * channels * kLanes;
  if (tap_step < 0) filter -= (plan.problem.taps() - 1) * tap_step;

  // A copy with the padding in place, in which every value is at a constant offset.
  alignas(64) float pixels[kSpan][kLanes];
  if (inside.size() < kSpan) {
    for (int i = 0; i < kSpan; ++i) Store(pixels[i], F32{});
  }
  F32 sums[kRun] = {};
  for (int64_t d = depths.begin; d < depths.end; ++d) {
    for (int64_t h = heights.begin; h < heights.end; ++h) {
      const int64_t plane = image * depth.input + at_depth + d - depth.padding;
      const int64_t origin =
          (plane * height.input + at_height + h - height.padding) * width.input + start;
      const float* weights = filter + (d * height.taps + h) * kNarrowTaps * tap_step;
      for (int64_t channel = 0; channel < channels; channel += kLanes) {
        const int count = static_cast<int>(std::min<int64_t>(channels - channel, kLanes));
#pragma GCC unroll 4
        for (int64_t i = inside.begin; i < inside.end; ++i) {
          Store(pixels[i], Load(source + (origin + i) * channels + channel, count));
        }
        // The row after this one is read next, or for the next row of the result.
        const int64_t upcoming = (origin + width.input) * channels + channel;
        for (int c = 0; c < count; ++c, weights += kLanes) {
          for (int i = 0; i < 2; ++i)
            Prefetch(source, (upcoming + (2 * c + i) * channels) * sizeof(float));
          F32 taps[kNarrowTaps];
          for (int tap = 0; tap < kNarrowTaps; ++tap) taps[tap] = Load(weights + tap * tap_step);
#pragma GCC unroll 32
          for (int i = 0; i < kSpan; ++i) {
#pragma GCC unroll 3
            for (int tap = 0; tap < kNarrowTaps; ++tap) {
              if (0 <= i - tap && i - tap < kRun) sums[i - tap] += pixels[i][c] * taps[tap];
            }
          }
        }
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRun; ++i) done[i] = sums[i];
}

template <int kRun = kLongestNarrowRun>
auto SumRunOf(int64_t length) {
  if constexpr (kRun > 3 * kNarrowRunStep) {
    if (length < kRun) return SumRunOf<kRun - kNarrowRunStep>(length);
  }
  return SumRun<kRun>;
}

}  // namespace

template <Isa kTarget>
void NarrowLoops<kTarget>::Run(const NarrowPlan& plan, const Buffers& buffers, const float* filter,
                               Range rows) {
  if constexpr (kTarget == Isa::kAvx512) {
    const Finisher<float> finisher(plan.problem, buffers);
    const int channels = static_cast<int>(plan.problem.result_channels());
    const F32 bias = finisher.Bias(0, channels);
    const int64_t length = plan.axes[2].output;
    const auto sum_run = SumRunOf(plan.run);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t first = 0; first < length; first += plan.run) {
        F32 sums[kLongestNarrowRun];
        sum_run(plan, static_cast<const float*>(buffers.source), filter, row, first, sums);
        for (int64_t i = 0, count = std::min(plan.run, length - first); i < count; ++i) {
          const int64_t offset = (row * length + first + i) * channels;
          finisher.Prefetch(offset + plan.run * channels);
          finisher.Store(sums[i] + bias, offset, channels);
        }
      }
    }
  }
}

template struct NarrowLoops<kIsa>;

}  // namespace jax_mkl::conv
