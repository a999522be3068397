// Weighted sums of rows of an image, and of the pixels within its rows.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/resize/matrix.h"
#include "runtime/isa.h"

namespace jax_mkl::resize {

// Evenly spaced runs of elements, such as a part of each row.
struct Lines {
  DType dtype;
  std::byte* data;
  int64_t stride;  // In elements.

  static Lines Of(float* data, int64_t stride) {
    return {DType::kF32, reinterpret_cast<std::byte*>(data), stride};
  }

  // From a later line on, and from a later element of each.
  Lines From(int64_t line, int64_t element = 0) const {
    return {dtype, data + (line * stride + element) * (dtype == DType::kF32 ? 4 : 2), stride};
  }
};

// How many rows of pixels with few channels are resized at once. Each vector then has one channel
// of one pixel from each of several rows.
inline constexpr int64_t kRowsAtOnce = 32;

template <Isa>
struct Loops {
  // Each line of `to` is one of the block's outputs, and each line of `from` one of its inputs.
  // `streams` comes from WorthStreaming.
  static void SumLines(const Matrix& matrix, const Block& block, const Lines& from, const Lines& to,
                       int64_t length, bool streams);

  // Each line holds the block's pixels. Line i of `to` is made from line rows[i] of `from`.
  // `scratch` has room for kRowsAtOnce rows of the block's inputs and outputs, in float32, unless
  // the channels fill a vector.
  static void SumPixels(const Matrix& matrix, const Block& block, const Lines& from,
                        std::span<const int64_t> rows, const Lines& to, int64_t channels,
                        float* scratch, bool streams);
};

}  // namespace jax_mkl::resize
