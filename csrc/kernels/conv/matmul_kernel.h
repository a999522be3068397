// What the three directions of the general matrix product share.
#pragma once

#include <algorithm>
#include <ranges>

#include "kernels/conv/matmul.h"

namespace jax_mkl::conv {

// The columns of a product that one gathered tile is multiplied into.
inline constexpr int64_t kBlockColumns = 512;
// What a task keeps adding to should stay in the second-level cache.
inline constexpr int64_t kSumsBytes = 384 << 10;
inline constexpr int64_t kTasksPerThread = 4;

class MatmulKernel : public Kernel {
 public:
  std::string name() const override { return "matmul_" + LoopsName(); }

 protected:
  MatmulKernel(const Problem& problem, const Panels& panels, int threads)
      : problem_(problem),
        panels_(panels),
        pixels_(problem.batch * problem.output_pixels()),
        block_columns_(PieceSize(panels.span_columns, kBlockColumns / panels.width * panels.width,
                                 panels.width)),
        blocks_(CeilDiv(panels.span_columns, block_columns_)),
        tile_(ReserveFloats(kTilePixels * kTileStride, threads)) {}

  static Panels FilterPanels(const Problem& p) {
    return ForwardPanels(p, p.groups, WidthFor(p.outputs), WidthFor(p.outputs));
  }

  Windows InputWindows(int64_t group) const {
    return {problem_.axes, problem_.groups, problem_.inputs, group};
  }

  Windows OutputPixels(int64_t group) const {
    return {{Axis{}, Axis{}, Axis{pixels_, pixels_}}, problem_.groups, problem_.outputs, group};
  }

  Range Block(int64_t index) const {
    return Range::Piece(panels_.span_columns, block_columns_, index);
  }

  int64_t PanelOffset(int64_t group, int64_t column) const {
    return (group * panels_.per_span() + column / panels_.width) * panels_.panel_size();
  }

  void Gather(const Windows& windows, const void* image, Range pixels, Range columns, float* tile,
              int64_t stride = kTileStride) const {
    JAX_MKL_DISPATCH(MatmulLoops, Gather)
    (windows, problem_.dtype, image, pixels, columns, tile, stride);
  }

  // The part of an array that the windows of `pixels` read and those of earlier pixels do not.
  Upcoming NewlyRead(const Windows& windows, const void* image, Range pixels) const {
    const auto frontier = [&](int64_t pixel) {
      int64_t rest = std::min(pixel, pixels_ - 1), position = 0, scale = 1;
      for (const Axis& axis : windows.axes | std::views::reverse) {
        const int64_t last = rest % axis.output * axis.stride + axis.extent() - 1 - axis.padding;
        position += std::clamp<int64_t>(last, 0, axis.input - 1) * scale;
        rest /= axis.output;
        scale *= axis.input;
      }
      const int64_t elements = (position + rest * scale) * windows.groups * windows.channels;
      return static_cast<const std::byte*>(Advance(image, elements, problem_.dtype));
    };
    const std::byte* begin = frontier(pixels.begin);
    return {begin, windows.groups > 1 ? begin : std::max(begin, frontier(pixels.end))};
  }

  static Range After(Range pixels) { return {pixels.end, pixels.end + pixels.size()}; }

  // The matrix that windows are multiplied by, from some column on.
  struct Factor {
    const float* data;
    int64_t row_stride, panel_stride;
  };

  Factor Packed(const float* packed, int64_t group, Range columns) const {
    return {packed + PanelOffset(group, columns.begin), panels_.width, panels_.panel_size()};
  }

  void Multiply(const Windows& windows, const void* image, Range pixels, Factor factor,
                int64_t columns, Upcoming written, float* tile, float* product) const {
    Lookahead lookahead{{written, NewlyRead(windows, image, After(pixels))}};
    const int64_t depth = PieceSize(panels_.rows, kTileDepth, 1);
    for (int64_t first = 0; first < panels_.rows; first += depth) {
      const Range rows{first, std::min(first + depth, panels_.rows)};
      Gather(windows, image, pixels, rows, tile);
      JAX_MKL_DISPATCH(MatmulLoops, Multiply)
      ({tile, false, pixels.size(), rows.size(), columns, factor.data + first * factor.row_stride,
        panels_.width, factor.row_stride, factor.panel_stride, product, product_stride(),
        panels_.width, first > 0, lookahead});
    }
  }

  // Not a power of two, which would crowd the rows into a few sets of the cache.
  int64_t product_stride() const { return block_columns_ | 16; }

  Problem problem_;
  Panels panels_;
  int64_t pixels_, block_columns_, blocks_;
  Region tile_;
};

std::unique_ptr<Kernel> PlanMatmulFilterGrad(const Problem& problem, const Threads& threads);

}  // namespace jax_mkl::conv
