#include "kernels/conv/problem.h"

#include <utility>

#include "gemm/blocking.h"

namespace jax_mkl::conv {

FilterStrides Problem::Strides() const {
  if (packed) {
    const int64_t tap = steps() * gemm::kLineColumns, line = taps() * tap;
    return {tap, gemm::kLineColumns, 1, CeilDiv(outputs, gemm::kLineColumns) * line, line};
  }
  if (filter_first) return {1, taps(), taps() * inputs, taps() * inputs * outputs};
  return {inputs * output_channels(), output_channels(), 1, outputs};
}

Problem Problem::Reversed() const {
  Problem reversed = *this;
  for (Axis& axis : reversed.axes) axis = axis.Reversed();
  std::swap(reversed.inputs, reversed.outputs);
  std::swap(reversed.filter.input, reversed.filter.output);
  reversed.filter.origin += (taps() - 1) * filter.tap;
  reversed.filter.tap = -filter.tap;
  return reversed;
}

Problem Problem::AsForward() const {
  if (direction != Direction::kInputGrad) return *this;
  Problem reversed = Reversed();
  reversed.direction = Direction::kForward;
  return reversed;
}

Problem Problem::Flattened(int64_t image_pixels) const {
  Problem flat = *this;
  // Blocks of channels lie between one image's pixels and the next one's.
  const int64_t length = block ? image_pixels : std::exchange(flat.batch, 1) * image_pixels;
  flat.axes = {Axis{}, Axis{}, Axis{length, length}};
  return flat;
}

Problem Problem::WithoutProducts() const {
  const bool reverses = direction == Direction::kInputGrad;
  Problem rest = Flattened(reverses ? input_pixels() : output_pixels());
  if (reverses) rest.direction = Direction::kForward;
  rest.outputs = reverses ? input_channels() : output_channels();
  rest.examples = rest.inputs = rest.source_cycles = 0;
  rest.groups = 1;
  rest.filter = {};
  rest.packed = false;
  return rest;
}

}  // namespace jax_mkl::conv
