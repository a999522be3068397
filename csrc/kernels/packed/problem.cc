#include "kernels/packed/problem.h"

#include <algorithm>

#include "runtime/errors.h"

namespace jax_mkl::packed {
namespace {

// A float32 call has the first three. Either kind may end with a residual.
enum Operand {
  kX,
  kW,
  kBias,
  kWScale,
  kXScale,
  kXZero,
  kYScale,
  kYZero,
  kResidualScale,
  kResidualZero
};

int64_t RequiredOperands(bool quantized) { return 1 + (quantized ? kResidualZero : kBias); }

void CheckTypes(const Call& call, const Problem& problem) {
  const auto is_value = [&](DType dtype) {
    return dtype == DType::kF32 || (problem.quantized && IsByte(dtype));
  };
  const Array &x = call.Operand(kX), &w = call.Operand(kW);
  Require(problem.quantized ? IsByte(x.dtype) && w.dtype == DType::kI8
                            : x.dtype == DType::kF32 && w.dtype == DType::kF32,
          "there is no kernel for an input ", x, " and weights ", w);
  Require(is_value(problem.y_dtype) && is_value(problem.residual_dtype),
          "there is no kernel for a result of ", problem.y_dtype, " and a residual of ",
          problem.residual_dtype);
}

void CheckTerms(const Call& call, const Problem& problem, Dims instances) {
  const Array& bias = call.Operand(kBias);
  Require(bias.rank() == std::ssize(instances) + 1 &&
              conv::Equal(bias.dims.first(instances.size()), instances),
          "the bias ", bias, " does not fit the weights ", call.Operand(kW));
  for (int64_t index = kBias; index < RequiredOperands(problem.quantized); ++index) {
    const Array& term = call.Operand(index);
    const bool zero_point = index == kXZero || index == kYZero || index == kResidualZero;
    Require(term.dtype == (zero_point ? DType::kI32 : DType::kF32) &&
                conv::Equal(term.dims, index <= kWScale ? bias.dims : instances),
            "operand ", index, " cannot be ", term, " with a bias ", bias);
  }
}

int32_t ClampTo(DType dtype, int32_t value) {
  if (!IsByte(dtype)) return 0;
  return dtype == DType::kI8 ? std::clamp(value, -128, 127) : std::clamp(value, 0, 255);
}

}  // namespace

Problem ParseProblem(const Call& call, bool quantized) {
  const bool has_residual = std::ssize(call.operands) > RequiredOperands(quantized);
  call.RequireCounts(RequiredOperands(quantized) + has_residual, 1);
  const Array &x = call.Operand(kX), &w = call.Operand(kW), &y = call.Result(0);
  const Array& residual = has_residual ? call.operands.back() : y;
  const int64_t block = quantized ? 0 : call.Int("block", 0, kBlockOutputs);
  Require(block % 8 == 0, "attribute block must be 0, 8 or 16, got ", block);

  Problem problem{};
  problem.quantized = quantized;
  problem.blocked = block > 0;
  problem.x_dtype = x.dtype;
  problem.y_dtype = y.dtype;
  problem.residual_dtype = residual.dtype;
  problem.activation = ParseActivation(call);
  CheckTypes(call, problem);
  Require(residual.SameShape(y), "the residual ", residual, " does not have the shape of ", y);

  const Dims window = conv::ParseWindow(call);
  const int64_t rank = std::ssize(window);
  const int64_t instance_axes = w.rank() - rank - 5;
  const int64_t leading_axes = x.rank() - rank - 1 - problem.blocked;
  conv::CheckLeadingAxes(x, w, y, instance_axes, leading_axes);
  const Dims leading = x.dims.first(leading_axes), instances = w.dims.first(instance_axes);
  CheckTerms(call, problem, instances);

  const Dims filter = w.dims.last(rank + 5);
  const int64_t depth = kStepBytes / SizeOf(w.dtype), outputs = call.Operand(kBias).dims.back();
  problem.groups = filter[0];
  problem.steps = filter[rank + 2];
  Require(0 < problem.groups && problem.groups <= INT32_MAX && problem.steps <= INT32_MAX &&
              outputs <= INT32_MAX && outputs % problem.groups == 0,
          "the weights ", w, " do not fit ", outputs, " output channels");
  problem.outputs = outputs / problem.groups;
  problem.inputs = quantized ? x.dims.back() / problem.groups : problem.steps;
  Require(filter[1] == problem.blocks() && conv::Equal(filter.subspan(2, rank), window) &&
              problem.inputs <= INT32_MAX && problem.steps == CeilDiv(problem.inputs, depth) &&
              filter[rank + 3] == kBlockOutputs && filter[rank + 4] == depth,
          "the weights ", w, " are not packed for this window, ", x, " and ", y);
  const auto holds = [&](const Array& array, int64_t per_group) {
    const int64_t channels = problem.groups * per_group;
    if (!problem.blocked) return array.dims.back() == channels;
    return array.dims.back() == block && array.dims[leading_axes] == CeilDiv(channels, block) &&
           (problem.groups == 1 || per_group % block == 0);
  };
  Require(holds(x, problem.inputs) && holds(y, problem.outputs), "the channels of ", x, ", ", w,
          " and ", y, " differ");

  problem.axes = conv::ParseAxes(call, x, y, window);
  if (y.size() == 0) return problem;
  problem.instances = Product(instances);
  problem.batch = Product(leading.subspan(instance_axes));
  problem.has_products = x.size() > 0;
  if (!problem.blocked && std::ranges::all_of(problem.axes, &Axis::pointwise)) {
    const int64_t pixels = y.size() / outputs / problem.instances;
    problem.axes = {Axis{}, Axis{}, Axis{pixels, pixels}};
    problem.batch = 1;
  }
  const auto [d, h, r] = problem.axes;
  const int64_t steps = problem.groups * problem.steps;
  problem.x = {problem.has_products ? d.input * h.input * r.input : 0, steps,
               block ? block : std::max<int64_t>(steps, 1)};
  problem.y = {d.output * h.output * r.output, outputs, block ? block : outputs};
  return problem;
}

Operands OperandsOf(const Call& call, const Problem& problem, int64_t instance) {
  const auto of = [&](const Array& array) {
    return array.as<std::byte>() + array.bytes() / problem.instances * instance;
  };
  const auto floats = [&](Operand index) {
    return call.operands[index].as<float>() + problem.y.channels * instance;
  };
  const bool has_residual = std::ssize(call.operands) > RequiredOperands(problem.quantized);
  Operands operands{of(call.operands[kX]), of(call.operands[kW]), floats(kBias),
                    has_residual ? of(call.operands.back()) : nullptr, of(call.results[0])};
  if (!problem.quantized) return operands;

  const auto zero_point = [&](Operand index, DType dtype) {
    return ClampTo(dtype, call.operands[index].as<int32_t>()[instance]);
  };
  operands.w_scale = floats(kWScale);
  operands.x_scale = call.operands[kXScale].as<float>()[instance];
  operands.x_zero = zero_point(kXZero, problem.x_dtype) + 128 * (problem.x_dtype == DType::kI8);
  operands.y_scale = call.operands[kYScale].as<float>()[instance];
  operands.y_zero = zero_point(kYZero, problem.y_dtype);
  operands.residual_scale = call.operands[kResidualScale].as<float>()[instance];
  operands.residual_zero = zero_point(kResidualZero, problem.residual_dtype);
  return operands;
}

}  // namespace jax_mkl::packed
