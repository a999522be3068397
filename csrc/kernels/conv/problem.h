// One direction of a convolution, checked and in one form. Activations are channels-last.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/activation.h"
#include "runtime/call.h"
#include "runtime/range.h"

namespace jax_mkl::conv {

enum class Direction { kForward, kInputGrad, kFilterGrad };

// In the order of Method in jax_mkl/ops/conv/costs.py.
enum class Method { kOneDnn, kMatmul, kChannelwise, kWinograd };

// Output position o reads input positions o * stride + tap * dilation - padding.
struct Axis {
  int64_t input = 1, output = 1, taps = 1, stride = 1, dilation = 1, padding = 0;

  int64_t extent() const { return (taps - 1) * dilation + 1; }
  int64_t high_padding() const { return (output - 1) * stride + extent() - input - padding; }
  // Without dilation: the taps that read the input for an output position, or a reversed range.
  Range TapsInside(int64_t at) const {
    const int64_t start = at * stride - padding;
    return {std::max<int64_t>(-start, 0), std::min(input - start, taps)};
  }
  bool pointwise() const { return taps == 1 && stride == 1 && padding == 0 && input == output; }
  bool trivial() const { return pointwise() && input == 1; }
};

// Describes the forward convolution, whatever the direction.
struct Problem {
  Direction direction;
  Method method;
  DType dtype;
  int64_t instances;  // Each has weights of its own. A kernel sees one at a time.
  int64_t batch;
  int64_t groups, inputs, outputs;  // Channels are per group.
  // Depth, height and width, with trivial axes first. A pointwise problem is one long row.
  std::array<Axis, 3> axes;
  bool filter_first;  // (out, in, *window) in place of (*window, in, out).
  bool has_bias;      // Added to the result or, with the filter's gradient, a second result.
  bool has_residual = false;
  Activation activation;
  bool empty;  // There is nothing to multiply.

  // As the target is named.
  std::string_view operation() const {
    return forward()                            ? "conv"
           : direction == Direction::kInputGrad ? "conv_input_grad"
                                                : "conv_filter_grad";
  }
  bool forward() const { return direction == Direction::kForward; }
  bool pointwise() const { return axes[1].trivial() && axes[2].pointwise(); }
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t input_pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t output_pixels() const { return axes[0].output * axes[1].output * axes[2].output; }
  int64_t input_channels() const { return groups * inputs; }
  int64_t output_channels() const { return groups * outputs; }
  int64_t filter_size() const { return taps() * inputs * output_channels(); }

  // The forward direction and the input's gradient both make a result from a source.
  int64_t source_pixels() const { return forward() ? input_pixels() : output_pixels(); }
  int64_t result_pixels() const { return forward() ? output_pixels() : input_pixels(); }
  int64_t source_channels() const { return forward() ? input_channels() : output_channels(); }
  int64_t result_channels() const { return forward() ? output_channels() : input_channels(); }

  int64_t tap_stride() const { return filter_first ? 1 : inputs * output_channels(); }
  int64_t input_stride() const { return filter_first ? taps() : output_channels(); }
  int64_t output_stride() const { return filter_first ? taps() * inputs : 1; }
  int64_t source_stride() const { return forward() ? input_stride() : output_stride(); }
  int64_t result_stride() const { return forward() ? output_stride() : input_stride(); }
};

// One instance's arrays.
struct Buffers {
  const void* source;  // x, or dy for the input's gradient.
  const void* factor;  // w, or dy for the filter's gradient.
  const void* bias;
  const void* residual;
  void* result;
  void* bias_grad;
};

inline bool Equal(Dims first, Dims second) { return std::ranges::equal(first, second); }

Dims ParseWindow(const Call& call);

// `x` and `y` must share their leading axes, and `w` the first of those.
void CheckLeadingAxes(const Array& x, const Array& w, const Array& y, int64_t instance_axes,
                      int64_t leading_axes);

// Checks the window's attributes against the axes of `x` and `y` that come before their last. The
// caller has checked the ranks. Trivial axes come first.
std::array<Axis, 3> ParseAxes(const Call& call, const Array& x, const Array& y, Dims window);

// Throws std::invalid_argument unless every shape, dtype and attribute fits. Reads no data.
Problem ParseProblem(const Call& call, Direction direction);

Buffers BuffersOf(const Call& call, const Problem& problem, int64_t instance);

}  // namespace jax_mkl::conv
