// Winograd's F(4x4, 3x3). A tile of 4x4 outputs, its patch of 6x6 inputs and the filter are each
// transformed to 36 points, where the convolution is one matrix product for each point: 36
// multiplications in place of 144. A third spatial axis is not transformed: its taps join the
// channels that the products sum over.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "kernels/conv/kernel.h"

namespace jax_mkl::winograd {

using conv::Axis;
using conv::Buffers;
using conv::Problem;

inline constexpr int kTile = 4;
inline constexpr int kPatch = kTile + 2;
inline constexpr int kPoints = kPatch * kPatch;
inline constexpr int kTaps = 9;
// Floats in a cache line, and in the widest vector.
inline constexpr int64_t kLine = 16;
// What is transformed for all threads at once should stay in the last-level cache.
inline constexpr int64_t kMostSharedFloats = 4 << 20;

// A tile's first pixel.
struct Corner {
  int64_t image, depth, row, column;
};

// An array of activations, as it lies under the tiles.
struct Image {
  std::array<int64_t, 3> size, padding;
  // Beyond these the array counts as zeros, since only a tile's overhang would read it.
  int64_t row_end, column_end;
  int64_t channels;

  // Calls body(index, offset, inside) for a square of pixels. Offsets count elements.
  template <int kSide, class Body>
  void ForSquare(const Corner& corner, int64_t depth_tap, const Body& body) const {
    const int64_t depth = corner.depth + depth_tap - padding[0];
    const int64_t top = corner.row - padding[1], left = corner.column - padding[2];
    const bool has_plane = 0 <= depth && depth < size[0];
    // Unsigned, since a square far out in the padding may have an offset that wraps.
    const uint64_t plane = static_cast<uint64_t>(corner.image) * size[0] + depth;
    uint64_t start = ((plane * size[1] + top) * size[2] + left) * channels;
    const auto visit = [&](const auto& is_inside) {
      for (int row = 0; row < kSide; ++row, start += size[2] * channels) {
        for (int column = 0; column < kSide; ++column) {
          body(row * kSide + column, static_cast<int64_t>(start + column * channels),
               is_inside(top + row, left + column));
        }
      }
    };
    const auto is_inside = [&](int64_t row, int64_t column) {
      return has_plane && 0 <= row && row < row_end && 0 <= column && column < column_end;
    };
    if (is_inside(top, left) && is_inside(top + kSide - 1, left + kSide - 1)) {
      visit([](int64_t, int64_t) { return true; });
    } else {
      visit(is_inside);
    }
  }
};

// The problem as a convolution from `patched` to `tiled`. For the input's gradient that is the
// adjoint one, from dy to dx.
struct Tiling {
  explicit Tiling(const Problem& problem);

  int64_t count() const { return batch * tiled.size[0] * rows * columns; }
  // What the products sum over, or give for the filter's gradient: depth taps, then channels.
  int64_t terms() const { return depth_taps * patched.channels; }

  // Calls body(index, corner), with indices from 0.
  template <class Body>
  void ForTiles(Range tiles, const Body& body) const {
    const int64_t line = tiles.begin / columns, plane = line / rows;
    Corner at{plane / tiled.size[0], plane % tiled.size[0], line % rows * kTile,
              tiles.begin % columns * kTile};
    for (int64_t index = 0; index < tiles.size(); ++index) {
      body(index, at);
      if ((at.column += kTile) == columns * kTile) at = {at.image, at.depth, at.row + kTile, 0};
      if (at.row == rows * kTile) at = {at.image, at.depth + 1, 0, 0};
      if (at.depth == tiled.size[0]) at = {at.image + 1, 0, 0, 0};
    }
  }

  // Calls body(depth_tap, channels, index of their first term in `terms`).
  template <class Body>
  void ForDepthTaps(Range terms, const Body& body) const {
    for (int64_t tap = terms.begin / patched.channels, term = terms.begin; term < terms.end;
         ++tap) {
      const int64_t start = tap * patched.channels;
      const int64_t end = std::min(terms.end, start + patched.channels);
      body(tap, Range{term - start, end - start}, term - terms.begin);
      term = end;
    }
  }

  DType dtype;
  Image patched, tiled;
  int64_t batch, depth_taps, rows, columns;
  // Where the plain filter has the weight of a tap, a channel of `patched` and one of `tiled`.
  int64_t filter_origin, tap_stride, patched_stride, tiled_stride;
};

// A matrix for each of the 36 points. Strides count floats.
struct Matrices {
  float* data;
  int64_t point_stride, row_stride;
};

// The shape of Matrices in memory, with rows of whole vectors.
struct MatricesLayout {
  MatricesLayout() = default;
  // An odd number of lines between points keeps them out of one set of the cache.
  MatricesLayout(int64_t rows, int64_t columns)
      : row_stride(RoundUp(columns, kLine)), point_stride(rows * row_stride | kLine) {}

  int64_t size() const { return kPoints * point_stride; }
  Matrices at(float* data) const { return {data, point_stride, row_stride}; }

  int64_t row_stride = 0, point_stride = 0;
};

// [0, size) in nearly equal pieces of at most `most`, rounded up to a multiple of `multiple`.
struct Pieces {
  Pieces() = default;
  Pieces(int64_t size, int64_t most, int64_t multiple)
      : size(size), length(PieceSize(size, most, multiple)), count(CeilDiv(size, length)) {}

  Range operator[](int64_t index) const { return Range::Piece(size, length, index); }

  int64_t size = 0, length = 0, count = 0;
};

std::unique_ptr<conv::Kernel> PlanFiltering(const Problem& problem, int threads);
std::unique_ptr<conv::Kernel> PlanFilterGrad(const Problem& problem, int threads);

}  // namespace jax_mkl::winograd
