// Between the arrays and the 36 points. Ranges of channels are those of the tiled array.
#pragma once

#include "kernels/winograd/tiles.h"
#include "runtime/isa.h"

namespace jax_mkl::winograd {

// No transform is given more terms or channels than this.
inline constexpr int64_t kMostChannels = 256;

// These matrices have a row for each tile.
template <Isa>
struct ImageLoops {
  static void FromPatches(const Tiling& tiling, const void* image, Range tiles, Range terms,
                          Matrices to);
  // Also adds the pixels to `totals`, which has room for whole vectors, unless that is null.
  static void FromTiles(const Tiling& tiling, const void* image, Range tiles, Range channels,
                        Matrices to, float* totals);
  // Writes the result, with its epilogue.
  static void ToTiles(const Tiling& tiling, Matrices from, Range tiles, Range channels,
                      const Problem& problem, const Buffers& buffers);
};

// And these have a row for each term.
template <Isa>
struct FilterLoops {
  static void FromFilter(const Tiling& tiling, const void* filter, Range terms, Range channels,
                         Matrices to);
  static void ToFilter(const Tiling& tiling, Matrices from, Range terms, Range channels,
                       DType dtype, void* filter);
  // Adds up some elements of `parts` arrays that are `stride` floats apart, in order.
  static void AddParts(const float* from, int64_t parts, int64_t stride, Range elements,
                       DType dtype, void* to);
};

}  // namespace jax_mkl::winograd
