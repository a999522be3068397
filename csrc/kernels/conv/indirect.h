// Small images with many channels, where much of a window is padding or falls between the strides.
// The result's pixels are sorted by which taps reach the source, and only those are multiplied,
// straight from the source.
#pragma once

#include <span>
#include <vector>

#include "kernels/conv/panels.h"

namespace jax_mkl::conv {

// The pixels of one image that use the same taps. Positions count pixels within the image.
struct PixelClass {
  struct Tap {
    int64_t index, shift;
  };
  struct Pixel {
    int64_t result, source;  // A tap reads `source` plus its shift.
  };

  std::vector<Tap> taps;
  std::vector<Pixel> pixels;
};

// Some images, some of the source's channels and one panel of the filter.
struct IndirectProduct {
  const Problem& problem;
  std::span<const PixelClass> classes;
  const float* source;  // The first of those channels in the first image.
  int64_t images, depth;
  const float* panel;  // A row for each tap and channel.
  float* sums;         // A row of the panel's width for each pixel.
  bool accumulate;
};

template <Isa>
struct IndirectLoops {
  static void Multiply(const IndirectProduct& product);
};

// For the forward direction and the input's gradient. Null where other kernels are as fast.
std::unique_ptr<Kernel> PlanIndirect(const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::conv
