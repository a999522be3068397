// Depthwise convolutions of bytes, with one channel in and out for each group. Two taps are
// interleaved and widened to 16 bits, so that one instruction multiplies and adds both exactly.
#pragma once

#include "kernels/conv/kernel.h"

namespace jax_mkl::conv {

// The channels in a vector of bytes, which are summed together as a bundle.
constexpr int64_t BundleChannels(Isa isa) { return 4 * LanesOf(isa); }

// For each bundle in turn: what its sums start from, then the weights of each pair of taps.
struct PairedWeights {
  int32_t* data;
  int64_t taps, channels;

  int64_t pairs() const { return CeilDiv(taps, 2); }
  int64_t size(Isa isa) const { return RoundUp(channels, BundleChannels(isa)) * (1 + pairs()); }
};

// Pixels of a row for which the same taps lie in the padding.
struct PixelSpan {
  // What each tap reads for the first pixel and channel, and a spare one to fill the last pair.
  const uintptr_t* taps;
  int64_t count, step;  // A step takes each tap to the next pixel.
  uintptr_t end;        // Of the input. Channels are read in whole bundles, but not past this.
  DType dtype;
};

template <Isa>
struct ByteDepthwiseLoops {
  // `zero` is an unsigned byte, and a tap's weights are `stride` after those of the one before.
  static void Pair(const int8_t* from, int64_t stride, uint8_t zero, const PairedWeights& to);
  // Writes whole bundles, to rows that are `stride` apart.
  static void Sum(const PixelSpan& span, const PairedWeights& weights, int32_t* sums,
                  int64_t stride);
};

}  // namespace jax_mkl::conv
