// The filter as our loops read it, and its gradient as they write it: a float32 matrix, cut into
// panels of whole vectors that each lie contiguously in memory.
#pragma once

#include "kernels/conv/kernel.h"
#include "runtime/isa.h"

namespace jax_mkl::conv {

// Where a row or a column, whose index has three digits, starts in the plain filter.
struct FilterIndex {
  int64_t outer_stride;
  int64_t middle_size = 1, middle_stride = 0;
  int64_t inner_size = 1, inner_stride = 0;

  int64_t Offset(int64_t index) const {
    if (middle_size * inner_size == 1) return index * outer_stride;
    const int64_t rest = index / inner_size;
    return rest / middle_size * outer_stride + rest % middle_size * middle_stride +
           index % inner_size * inner_stride;
  }
};

inline constexpr int64_t kWidestPanel = 64;

struct Panels {
  int64_t rows;
  int64_t padded_rows;  // In a gradient, the last of these belongs to the bias.
  // No panel crosses from one span of columns into the next.
  int64_t spans, span_columns;
  int64_t columns;  // In each panel but a span's last.
  int64_t width;    // Those and their padding.
  FilterIndex row_index, column_index;

  // Rows are visited in the order in which they lie in the plain filter.
  int64_t RowAt(int64_t turn) const {
    const int64_t inner = row_index.middle_size, outer = rows / inner;
    const bool swapped = row_index.outer_stride < row_index.middle_stride;
    return swapped ? turn % outer * inner + turn / outer : turn;
  }

  int64_t per_span() const { return CeilDiv(span_columns, columns); }
  int64_t count() const { return spans * per_span(); }
  int64_t panel_size() const { return padded_rows * width; }
  int64_t size() const { return count() * panel_size(); }

  Range ColumnsOf(int64_t panel) const {
    const int64_t start = panel / per_span() * span_columns, first = panel % per_span() * columns;
    return {start + first, start + std::min(first + columns, span_columns)};
  }
};

// A row for each tap and input channel, and a column for each output channel.
inline Panels ForwardPanels(const Problem& p, int64_t spans, int64_t columns, int64_t width) {
  const int64_t rows = p.taps() * p.inputs;
  return {rows,
          rows,
          spans,
          p.output_channels() / spans,
          columns,
          width,
          {p.tap_stride(), p.inputs, p.input_stride()},
          {p.output_stride()}};
}

// A row for each tap and each of so many source channels, and a column for each result channel.
inline Panels SourcePanels(const Problem& p, int64_t channels, int64_t width) {
  const int64_t rows = p.taps() * channels;
  const FilterIndex row_index{p.tap_stride(), channels, p.source_stride()};
  return {rows, rows, 1, p.result_channels(), width, width, row_index, {p.result_stride()}};
}

// One panel of a gradient from some row on, in parts that are to be added up in order.
struct PanelSums {
  const float* data;
  int64_t first_row = 0;
  int64_t parts = 1, part_stride = 0;
};

template <Isa>
struct PanelLoops {
  // `packed` is that panel.
  static void Pack(const Panels& panels, DType dtype, const void* filter, int64_t panel, Range rows,
                   float* packed);
  static void Unpack(const Panels& panels, DType dtype, const PanelSums& sums, int64_t panel,
                     Range rows, const Buffers& buffers);
};

// Calls body(panel, rows) over the whole matrix, in pieces that stay in cache.
template <class Body>
void ForPanelPieces(const Threads& threads, const Panels& panels, const Body& body) {
  constexpr int64_t kRows = 64;
  const int64_t pieces = CeilDiv(panels.rows, kRows), count = panels.count();
  threads.For(pieces * count, [&](int64_t task, int) {
    body(task % count, Range::Piece(panels.rows, kRows, task / count));
  });
}

inline void PackFilter(const Threads& threads, const Panels& panels, DType dtype,
                       const void* filter, float* packed) {
  ForPanelPieces(threads.ForBytes(panels.size() * 4), panels, [&](int64_t panel, Range rows) {
    JAX_MKL_DISPATCH(PanelLoops, Pack)(panels, dtype, filter, panel, rows,
                                       packed + panel * panels.panel_size());
  });
}

inline void UnpackGradient(const Threads& threads, const Panels& panels, DType dtype,
                           const Region& packed, int64_t parts, std::byte* scratch,
                           const Buffers& buffers) {
  ForPanelPieces(threads.ForBytes(packed.bytes * parts), panels, [&](int64_t panel, Range rows) {
    const PanelSums sums{packed.in(scratch) + panel * panels.panel_size(), 0, parts,
                         packed.stride / 4};
    JAX_MKL_DISPATCH(PanelLoops, Unpack)(panels, dtype, sums, panel, rows, buffers);
  });
}

}  // namespace jax_mkl::conv
