// A convolution with packed weights, in float32 or in bytes.
//
// The weights are (groups, blocks, *window, steps, 16, depth): blocks of 16 output channels, and
// steps of four bytes of input channels, which is one float or four integers. That order is the
// same on every machine, and suits every vector width.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/conv/kernel.h"

namespace jax_mkl::packed {

using conv::Axis;

inline constexpr int64_t kBlockOutputs = 16;
inline constexpr int64_t kStepBytes = 4;
// One step of one block of the weights.
inline constexpr int64_t kLineBytes = kBlockOutputs * kStepBytes;

// Where the channels of an image lie. Channels-last is one block of all the channels.
struct ImageLayout {
  int64_t pixels, channels, block;

  int64_t size() const { return pixels * RoundUp(channels, block); }
  int64_t Offset(int64_t channel) const {
    return channel / block * pixels * block + channel % block;
  }
};

struct Problem {
  bool quantized;
  bool blocked;
  DType x_dtype, y_dtype, residual_dtype;
  int64_t instances;  // Each has weights and scales of its own.
  int64_t batch;
  int64_t groups, inputs, steps, outputs;  // The last three are per group.
  std::array<Axis, 3> axes;
  ImageLayout x, y;  // The input's channels are counted in steps.
  Activation activation;
  bool has_products;

  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t blocks() const { return CeilDiv(outputs, kBlockOutputs); }
  int64_t block_bytes() const { return taps() * steps * kLineBytes; }
};

// One instance's arrays and numbers.
struct Operands {
  const std::byte *x, *w;
  const float* bias;
  const std::byte* residual;
  std::byte* y;

  // The rest is for bytes. The loops multiply unsigned inputs, in which `x_zero` stands for zero.
  const float* w_scale = nullptr;
  uint8_t x_zero = 0;
  float x_scale = 1, residual_scale = 1, y_scale = 1;
  int32_t residual_zero = 0, y_zero = 0;
};

// Throws std::invalid_argument unless every shape, dtype and attribute fits. Reads no data, and
// gives no instances if the result is empty.
Problem ParseProblem(const Call& call, bool quantized);

Operands OperandsOf(const Call& call, const Problem& problem, int64_t instance);

}  // namespace jax_mkl::packed
