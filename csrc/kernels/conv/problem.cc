#include "kernels/conv/problem.h"

#include <algorithm>

#include "runtime/errors.h"

namespace jax_mkl::conv {
namespace {

constexpr int64_t kLargest = INT32_MAX;
// Only an empty array can have a longer axis. Sums of a few such sizes cannot overflow.
constexpr int64_t kLongestAxis = int64_t{1} << 56;

void CheckBias(const Array& bias, Dims instances, const Array& activations) {
  Require(bias.rank() == std::ssize(instances) + 1 &&
              Equal(bias.dims.first(instances.size()), instances) &&
              bias.dims.back() == activations.dims.back(),
          "the bias ", bias, " does not fit ", activations);
}

}  // namespace

Dims ParseWindow(const Call& call) {
  const int64_t rank = std::ssize(call.Ints("window"));
  Require(rank <= 3, "there can be at most 3 spatial axes, got ", rank);
  return call.Ints("window", rank, 1, kLargest);
}

void CheckLeadingAxes(const Array& x, const Array& w, const Array& y, int64_t instance_axes,
                      int64_t leading_axes) {
  Require(0 <= instance_axes && instance_axes <= leading_axes && y.rank() == x.rank(),
          "the ranks of ", x, ", ", w, " and ", y, " do not fit the window's spatial axes");
  Require(Equal(y.dims.first(leading_axes), x.dims.first(leading_axes)) &&
              Equal(x.dims.first(instance_axes), w.dims.first(instance_axes)),
          "the leading axes of ", x, ", ", w, " and ", y, " differ");
}

std::array<Axis, 3> ParseAxes(const Call& call, const Array& x, const Array& y, Dims window) {
  const int64_t rank = std::ssize(window);
  const Dims strides = call.Ints("strides", rank, 1, kLargest);
  const Dims dilation = call.Ints("dilation", rank, 1, kLargest);
  const Dims low = call.Ints("padding_low", rank, -kLargest, kLargest);
  const Dims high = call.Ints("padding_high", rank, -kLargest, kLargest);
  const Dims inputs = x.dims.last(rank + 1), outputs = y.dims.last(rank + 1);
  std::array<Axis, 3> axes;
  auto place = axes.rbegin();
  for (int64_t i = rank - 1; i >= 0; --i) {
    Axis axis{inputs[i], outputs[i], window[i], strides[i], dilation[i], low[i]};
    Require(axis.input <= kLongestAxis, "the input is too long: ", x);
    Require(axis.extent() <= kLargest, "a window can span at most ", kLargest, " positions");
    const int64_t slack = axis.input + low[i] + high[i] - axis.extent();
    Require(axis.output == (slack < 0 ? 0 : slack / axis.stride + 1), "the window takes ", x,
            " to another size than ", y, " on spatial axis ", i);
    if (axis.taps == 1) axis.dilation = 1;
    // This also keeps oneDNN from one output column with a stride, where it takes the wrong
    // distance between rows (pytorch#169688).
    if (axis.output == 1) axis.stride = 1;
    if (!axis.trivial()) *place++ = axis;
  }
  return axes;
}

Problem ParseProblem(const Call& call, Direction direction) {
  Problem problem{};
  problem.direction = direction;
  problem.method = static_cast<Method>(call.Int("method", 0, 3));
  problem.groups = call.Int("groups", 1, kLargest);
  problem.filter_first = call.Flag("filter_first");
  problem.has_bias = call.Flag("bias");
  const bool filter_grad = direction == Direction::kFilterGrad;
  if (filter_grad) {
    call.RequireCounts(2, 1 + problem.has_bias);
  } else {
    problem.has_residual = call.Flag("residual");
    problem.activation = ParseActivation(call);
    call.RequireCounts(2 + problem.has_bias + problem.has_residual, 1);
  }

  const Array &source = call.Operand(0), &factor = call.Operand(1), &result = call.Result(0);
  problem.dtype = source.dtype;
  Require(IsFloat(problem.dtype), "expected float32, bfloat16 or float16, got ", source);
  for (const auto arrays : {call.operands, call.results}) {
    for (const Array& array : arrays) {
      Require(array.dtype == problem.dtype, "dtypes differ: ", source, " and ", array);
    }
  }
  const Array& x = direction == Direction::kInputGrad ? result : source;
  const Array& y = filter_grad ? factor : problem.forward() ? result : source;
  const Array& w = filter_grad ? result : factor;

  const Dims window = ParseWindow(call);
  const int64_t rank = std::ssize(window);
  const int64_t instance_axes = w.rank() - rank - 2, leading_axes = x.rank() - rank - 1;
  CheckLeadingAxes(x, w, y, instance_axes, leading_axes);
  const Dims leading = x.dims.first(leading_axes), instances = w.dims.first(instance_axes);
  problem.instances = Product(instances);
  problem.batch = Product(leading.subspan(instance_axes));

  const Dims filter = w.dims.last(rank + 2);
  Require(Equal(problem.filter_first ? filter.last(rank) : filter.first(rank), window),
          "the filter ", w, " does not have the window's shape");
  problem.inputs = x.dims.back() / problem.groups;
  problem.outputs = y.dims.back() / problem.groups;
  Require(x.dims.back() % problem.groups == 0 && y.dims.back() % problem.groups == 0 &&
              filter[problem.filter_first ? 1 : rank] == problem.inputs &&
              filter[problem.filter_first ? 0 : rank + 1] == y.dims.back(),
          "the channels of ", x, ", ", w, " and ", y, " do not fit ", problem.groups, " groups");

  if (problem.has_bias) {
    CheckBias(filter_grad ? call.Result(1) : call.Operand(2), instances, filter_grad ? y : result);
  }
  if (problem.has_residual) {
    Require(call.operands.back().SameShape(result), "the residual ", call.operands.back(),
            " does not have the shape of ", result);
  }
  problem.empty = x.size() == 0 || y.size() == 0;
  problem.axes = ParseAxes(call, x, y, window);
  if (!problem.empty && std::ranges::all_of(problem.axes, &Axis::pointwise)) {
    const int64_t pixels = problem.batch * problem.input_pixels();
    problem.axes = {Axis{}, Axis{}, Axis{pixels, pixels}};
    problem.batch = 1;
  }
  return problem;
}

Buffers BuffersOf(const Call& call, const Problem& problem, int64_t instance) {
  const auto of = [&](const Array& array) {
    return array.as<std::byte>() + array.bytes() / problem.instances * instance;
  };
  const bool filter_grad = problem.direction == Direction::kFilterGrad;
  return {of(call.operands[0]),
          of(call.operands[1]),
          problem.has_bias && !filter_grad ? of(call.operands[2]) : nullptr,
          problem.has_residual ? of(call.operands.back()) : nullptr,
          of(call.results[0]),
          problem.has_bias && filter_grad ? of(call.results[1]) : nullptr};
}

}  // namespace jax_mkl::conv
