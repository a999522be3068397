// Any convolution as a matrix product. A tile of pixels has its windows gathered into the rows of
// a small matrix, or scattered back from them, so the whole matrix never exists.
#pragma once

#include "kernels/conv/panels.h"

namespace jax_mkl::conv {

// A tile's rows are a multiple of this, and so of the rows of any block of registers.
inline constexpr int64_t kRowMultiple = 24;
inline constexpr int64_t kTilePixels = 4 * kRowMultiple;
// The columns that are gathered at once. As many rows of a panel fit the first-level cache.
inline constexpr int64_t kTileDepth = 5 * kRowMultiple;
// Leaves room for a store to run a vector past the end.
inline constexpr int64_t kTileStride = 144;

constexpr int64_t PanelWidth(Isa isa) { return LanesOf(isa) * (isa == Isa::kAvx512 ? 4 : 2); }

inline int64_t WidthFor(int64_t columns) {
  return PieceSize(columns, PanelWidth(CurrentIsa()), LanesOf(CurrentIsa()));
}

// The windows of one group's channels over an array. A window's columns go by tap, then channel.
struct Windows {
  std::array<Axis, 3> axes;
  int64_t groups, channels;
  int64_t group;
};

// Memory that is needed next. It is fetched while a product keeps the arithmetic units busy.
struct Upcoming {
  const std::byte *next = nullptr, *end = nullptr;
  // As many more stretches of `length` bytes, each `stride` after the one before.
  int64_t repeats = 0, length = 0, stride = 0;

  int64_t bytes() const { return end - next + repeats * length; }
};

struct Lookahead {
  std::array<Upcoming, 2> arrays;
  // Bytes for each step along the depth. Fetching faster than memory delivers stalls the product.
  int64_t pace = 64;
};

// For each tap, the pixels of a tile at which it reads the input and not the padding. The others
// hold zeros, which a product with the tile's transpose need not multiply.
struct Reached {
  static constexpr int64_t kMostTaps = 27;

  // Byte offsets of a pixel's row in the tile and in a panel.
  struct Step {
    uint32_t tile, panel;
  };

  int64_t taps, channels;
  int64_t first_column;  // Of a window, in the tile.
  int64_t counts[kMostTaps];
  Step steps[kMostTaps][kTilePixels];
};

// Rows of floats in panels: c = a * b, or c += a * b. `a` is a tile, or a tile's transpose.
struct MatrixProduct {
  const float* a;
  bool transposed;
  int64_t rows, depth, columns;
  const float* b;
  int64_t width, b_row_stride, b_panel_stride;
  float* c;
  int64_t c_row_stride, c_panel_stride;
  bool accumulate;
  Lookahead& lookahead;
  const Reached* reached = nullptr;
};

template <Isa>
struct MatmulLoops {
  // Also writes rows up to the next multiple of kRowMultiple, and columns up to a whole vector.
  static void Multiply(const MatrixProduct& product);
  // `pixels` count output positions over the batch, and are at most kTilePixels.
  static void Gather(const Windows& windows, DType dtype, const void* image, Range pixels,
                     Range columns, float* tile, int64_t tile_stride);
  // Adds a tile to `sums`, which holds the elements `kept` of the image and drops all others.
  static void Scatter(const Windows& windows, const float* tile, int64_t tile_stride, Range pixels,
                      Range columns, float* sums, Range kept);
  static void AddRows(const float* panel, int64_t rows, int64_t width, int64_t columns,
                      float* total);
};

}  // namespace jax_mkl::conv
