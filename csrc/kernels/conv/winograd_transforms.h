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

// Bytes become points of 16 bits. A step of four makes two terms, each a pair: one of its even
// bytes, and one of its odd bytes, which lies `odd_offset` terms later.
struct BytePoints {
  float* data;
  int64_t stride, odd_offset;
};

// The results of bytes are exact, and so the same as the direct kernel's, if neither an output's
// positive weights nor its negative ones sum to more than this in size.
inline constexpr int64_t kMostWinogradWeight = ((1 << 25) - 1) / 255;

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

  // F(4x4, 3x3) in integers. `zero` is the unsigned byte that stands for zero.
  static void FromBytePatch(const Square& from, int64_t steps, bool is_signed, uint8_t zero,
                            const BytePoints& to);
  static void FromByteFilter(const Square& from, int64_t columns, const BytePoints& to);
  static bool ToIntegerTile(const float* from, int64_t stride, int64_t channels, const Square& to);
  // Whether a line of packed bytes is within kMostWinogradWeight.
  static bool HasSmallWeights(const void* line, int64_t rows);
};

}  // namespace jax_mkl::conv
