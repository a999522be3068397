#include "kernels/conv/rounding.h"

#include <cmath>
#include <numeric>

namespace jax_mkl::conv {
namespace {

// It keeps a scale's inverse finite, also for an example of zeros.
constexpr float kLeastScale = 0x1p-100f;

struct Coding {
  float scale;
  uint8_t zero;
};

// The arithmetic is that of ops/int8/rounding.py.
Coding CodingOf(Extremes extremes) {
  const auto [low, high] = extremes;
  const float scale = std::max((high * 0.5f - low * 0.5f) * (2.0f / 255), kLeastScale);
  const float zero = std::nearbyint(-low * (1 / scale));
  return {scale, static_cast<uint8_t>(zero > 0 ? std::min(zero, 255.0f) : 0)};
}

class RoundedSource final : public Kernel {
 public:
  RoundedSource(const Problem& p, Planned kernel, int threads)
      : p_(p),
        kernel_(std::move(kernel)),
        size_(p.input_size() / p.examples),
        period_(Period(p.input_channels())) {
    outline_ = kernel_->outline();
    // Threads share an example only if there are too few to go round.
    const int64_t wanted = threads > 1 ? CeilDiv(2 * threads, p.examples) : 1;
    parts_ = Pieces({0, size_}, CeilDiv(size_, wanted), period_);
    inner_ = Reserve(kernel_->scratch_bytes());
    bytes_ = Reserve(p.input_size());
    factors_ = ReserveFloats(period_);
    extremes_ = Reserve(sizeof(Extremes) * p.examples * parts_.count);
    scales_ = ReserveFloats(p.examples * parts_.count);
    zeros_ = Reserve(p.examples);
  }

  void Run(const Threads& threads, const Buffers& given, std::byte* scratch) const override {
    for (int64_t at = 0; at < period_; at += p_.input_channels()) {
      std::copy_n(given.source_factors, p_.input_channels(), factors_.in(scratch) + at);
    }
    Round(threads.ForBytes(p_.input_size() * sizeof(float)), given, scratch);
    Buffers buffers = given;
    buffers.source = bytes_.in<uint8_t>(scratch);
    buffers.quantization.example_scales = scales_.in(scratch);
    buffers.quantization.example_rows = p_.pixels() / p_.examples;
    if (p_.finds_ranges) buffers.zero = 1, buffers.example_zeros = zeros_.in<uint8_t>(scratch);
    kernel_->RunAndCheck(threads, buffers, inner_.in<std::byte>(scratch));
  }

 private:
  // The factors of a few channels are repeated until they fill whole vectors of bytes.
  static int64_t Period(int64_t channels) {
    if (channels == 0 || channels > 4 * kMostLanes) return channels;
    return RoundUp(16 * kMostLanes, std::lcm(channels, 4 * kMostLanes));
  }

  // Leaves the bytes, and each example's scale and zero point.
  void Round(const Threads& threads, const Buffers& given, std::byte* scratch) const {
    const int64_t parts = parts_.count, all = p_.examples * parts;
    Extremes* const extremes = extremes_.in<Extremes>(scratch);
    float* const scales = scales_.in(scratch);
    // Calls body(floats, where they start, example, index) for each part of each example.
    const auto for_parts = [&](const auto& body) {
      const int64_t tasks = std::min<int64_t>(all, 2 * threads.count());
      threads.For(tasks, [&](int64_t task, int) {
        const Range some = Range::Part(all, tasks, task);
        for (int64_t index = some.begin; index < some.end; ++index) {
          const Range part = parts_[index % parts];
          const int64_t start = index / parts * size_ + part.begin;
          body(FactoredFloats{static_cast<const float*>(given.source) + start, part.size(),
                              factors_.in(scratch), period_},
               start, index / parts, index);
        }
      });
    };
    const auto find = JAX_MKL_DISPATCH(RoundingLoops, FindExtremes);
    const auto round = JAX_MKL_DISPATCH(RoundingLoops, Round);
    const auto joined = [&](int64_t example) {
      Extremes whole;
      for (const auto [low, high] : std::span(extremes + example * parts, parts)) {
        whole = {std::min(whole.low, low), std::max(whole.high, high)};
      }
      return whole;
    };
    if (p_.finds_ranges && parts > 1) {
      for_parts([&](const FactoredFloats& floats, int64_t, int64_t, int64_t index) {
        extremes[index] = find(floats);
      });
    }
    for_parts([&](const FactoredFloats& floats, int64_t start, int64_t example, int64_t index) {
      Coding coding{given.quantization.sum_scale, given.zero};
      if (p_.finds_ranges) coding = CodingOf(parts > 1 ? joined(example) : find(floats));
      const bool finite =
          round(floats, coding.scale, coding.zero, bytes_.in<uint8_t>(scratch) + start);
      scales[index] = finite ? coding.scale : NAN;
      if (index == example * parts) zeros_.in<uint8_t>(scratch)[example] = coding.zero;
    });
    for (int64_t example = 0; parts > 1 && example < p_.examples; ++example) {
      const std::span own(scales + example * parts, parts);
      const bool finite = std::ranges::none_of(own, [](float scale) { return std::isnan(scale); });
      scales[example] = finite ? own[0] : NAN;
    }
  }

  Problem p_;
  Planned kernel_;
  int64_t size_, period_;  // Of an example, and of the factors.
  Pieces parts_;
  Region inner_, bytes_, factors_, extremes_, scales_, zeros_;
};

}  // namespace

Planned WithRoundedSource(const Problem& problem, Planned kernel, int threads) {
  return std::make_unique<RoundedSource>(problem, std::move(kernel), threads);
}

}  // namespace jax_mkl::conv
