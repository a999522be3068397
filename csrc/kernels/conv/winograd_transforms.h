// Winograd's transforms, between squares of pixels or taps and the points of a polynomial.
#pragma once

#include <cstdint>

#include "runtime/isa.h"

namespace jax_mkl::conv {

// A tile is `side` by `side` outputs, its patch the inputs that it reads, and the filter is 3 by 3.
enum class Part { kTile, kPatch, kFilter };

// The first channel of each member, row by row, lies at `base` plus its offset in bytes.
struct Square {
  const void* base;
  const int64_t* offsets;
  int64_t ahead = 0;        // Of the square that is to be fetched.
  int64_t line_bytes = 64;  // From one line of 16 channels to the next.
};

// These read and write whole vectors of channels. Points are `stride` floats apart.
template <Isa>
struct WinogradLoops {
  using ToPoints = void (*)(const Square& from, int64_t channels, float* to, int64_t stride);
  // Gives whether all the points, and the corners that it wrote, are finite.
  using FromPoints = bool (*)(const float* from, int64_t stride, int64_t channels,
                              const Square& to);

  // A side of 2 has only what the forward direction needs.
  static ToPoints Forth(Part part, int side);
  static FromPoints Back(Part part, int side);
};

}  // namespace jax_mkl::conv
