#include "kernels/conv/trial.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "runtime/trial.h"
#include "runtime/trust.h"

namespace jax_mkl::conv {
namespace {

constexpr double kSmallMultiplications = 1 << 26;
constexpr int64_t kSmallElements = 1 << 19;
// Blocks of channels divide this, and rows are unrolled by less.
constexpr int64_t kPeriod = 64;

bool IsSmall(const Problem& p) {
  return p.input_size() + p.output_size() <= kSmallElements &&
         1.0 * p.batch * p.output_pixels() * p.filter_size() <= kSmallMultiplications;
}

// Takes whole strides out of the middle, so that both ends meet the padding as they did.
void Shorten(Axis& axis, int64_t period) {
  const int64_t padding = axis.padding + std::max<int64_t>(axis.high_padding(), 0);
  const int64_t fewest = CeilDiv(padding, axis.stride) + period + 1;
  const int64_t cut = axis.output - Shortened(axis.output, fewest, period);
  axis.output -= cut;
  axis.input -= cut * axis.stride;
}

Planned PlanOwnLoops(const Problem& p, const Threads& threads) {
  if (p.filter_grad()) return PlanFilterGrad(p, ThisMachine(), threads.count());
  Planned kernel = PlanDirect(p.AsForward(), ThisMachine(), threads.count());
  return kernel ? std::move(kernel) : PlanScatter(p.AsForward(), ThisMachine(), threads.count());
}

std::vector<int64_t> NumbersOf(const Problem& problem, int threads) {
  std::vector<int64_t> numbers = {threads,
                                  static_cast<int64_t>(problem.dtype),
                                  problem.filter_first,
                                  problem.has_bias,
                                  problem.batch,
                                  problem.groups,
                                  problem.inputs,
                                  problem.outputs};
  for (const Axis& axis : problem.axes) {
    numbers.insert(numbers.end(),
                   {axis.input, axis.output, axis.taps, axis.stride, axis.dilation, axis.padding});
  }
  return numbers;
}

// A read past the end of a pixel finds the first channel of the next.
void PlaceInfinities(const Problem& p, std::byte* source) {
  const int64_t pixels = p.batch * p.input_pixels();
  const int64_t second_half = p.batch > 1 ? p.batch / 2 * p.input_pixels() : pixels / 2;
  for (int64_t pixel = second_half; pixel < pixels; pixel += 2 * p.taps() + 1) {
    SetToInfinity(p.dtype, source, pixel * p.input_channels());
  }
}

bool GivesTheSame(const Kernel& kernel, const Kernel& own, const Problem& p, const Threads& threads,
                  bool with_infinities) {
  const bool filter_grad = p.filter_grad();
  const int64_t result_size = filter_grad ? p.filter_size() : p.output_size();
  const int64_t bias_size = p.has_bias * p.output_channels();

  Trial trial;
  std::byte* const source = trial.Numbers(p.dtype, p.input_size());
  if (with_infinities) PlaceInfinities(p, source);
  const std::byte* factor = trial.Numbers(p.dtype, filter_grad ? p.output_size() : p.filter_size());
  const std::byte* bias = p.has_bias && !filter_grad ? trial.Numbers(p.dtype, bias_size) : nullptr;
  const auto run = [&](const Kernel& which) {
    std::byte* const result = trial.Poisoned(result_size * SizeOf(p.dtype));
    std::byte* const bias_grad =
        p.has_bias && filter_grad ? trial.Poisoned(bias_size * SizeOf(p.dtype)) : nullptr;
    std::byte* const scratch = trial.Poisoned(which.scratch_bytes());
    which.Run(threads, {source, factor, bias, nullptr, result, bias_grad}, scratch);
    return std::tuple{result, bias_grad, which.CanariesIntact(scratch)};
  };
  const auto [expected, expected_bias, _] = run(own);
  const auto [found, found_bias, intact] = run(kernel);
  return intact && trial.intact() && Agree(p.dtype, found, expected, result_size) &&
         (!found_bias || Agree(p.dtype, found_bias, expected_bias, bias_size));
}

}  // namespace

ShapeKinds KindsOf(const Problem& problem) {
  const int64_t trivial_axes = problem.axes[0].trivial() + problem.axes[1].trivial();
  ShapeKinds kinds = KindsOfRank(3 - trivial_axes) | (problem.axes[2].output == 1) * kOneColumn;
  for (const Axis& axis : problem.axes) {
    kinds |= KindsOfAxis(axis.input, axis.taps, axis.stride, axis.dilation, axis.padded());
  }
  if (problem.groups > 1 && problem.inputs == 1 && problem.outputs == 1) {
    return kinds | kDepthwise | KindsOfChannels(problem.groups);
  }
  return kinds | (problem.groups > 1) * kGrouped | KindsOfChannels(problem.inputs) |
         KindsOfChannels(problem.outputs);
}

Problem WithoutEpilogue(Problem problem) {
  problem.has_residual = false;
  problem.activation = {};
  return problem;
}

Problem SmallProblemLike(const Problem& problem) {
  Problem small = WithoutEpilogue(problem);
  // With one image, no thread would share the batch and no infinity could cross to another.
  while (small.batch > 2 && !IsSmall(small)) small.batch = CeilDiv(small.batch, 2);
  if (!IsSmall(small)) Shorten(small.axes[0], 1);
  if (!IsSmall(small)) Shorten(small.axes[1], 2);
  if (!IsSmall(small)) Shorten(small.axes[2], kPeriod);
  for (const int64_t most : {4 * kPeriod, kPeriod}) {
    for (int64_t* channels : {&small.groups, &small.inputs, &small.outputs}) {
      if (!IsSmall(small)) *channels = Shortened(*channels, most, kPeriod);
    }
  }
  small.filter = small.Strides();
  return small;
}

bool PassesTrial(const Kernel& kernel, const Usage& usage, const Problem& p,
                 const Threads& threads) {
  if (std::max({p.input_size(), p.output_size(), p.filter_size()}) > kLargestTrial) return false;
  return TryOnce(usage, NumbersOf(p, threads.count()), [&] {
    const auto own = PlanOwnLoops(p, threads);
    // A filter gradient sums over the whole batch, so it has no example to keep an infinity from.
    return GivesTheSame(kernel, *own, p.AsForward(), threads, /*with_infinities=*/false) &&
           (p.filter_grad() || GivesTheSame(kernel, *own, p.AsForward(), threads, true));
  });
}

}  // namespace jax_mkl::conv
