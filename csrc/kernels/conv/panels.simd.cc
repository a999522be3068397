#include "kernels/conv/panels.h"

#include "runtime/simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

// Where each column of a panel starts in the plain filter.
struct Columns {
  Columns(const Panels& panels, int64_t panel) : range(panels.ColumnsOf(panel)) {
    for (int64_t column = 0; column < range.size(); ++column) {
      offsets[column] = panels.column_index.Offset(range.begin + column);
      contiguous &= offsets[column] == offsets[0] + column;
    }
  }

  Range range;
  int64_t offsets[kWidestPanel];
  bool contiguous = true;
};

template <class T>
void PackRows(const Panels& panels, const void* filter, int64_t panel, Range rows, float* packed) {
  const Columns columns(panels, panel);
  const int64_t size = columns.range.size();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* from = static_cast<const T*>(filter) + panels.row_index.Offset(row);
    T gathered[kWidestPanel];
    for (int64_t column = 0; column < size && !columns.contiguous; ++column) {
      gathered[column] = from[columns.offsets[column]];
    }
    from = columns.contiguous ? from + columns.offsets[0] : gathered;
    float* to = packed + panel * panels.panel_size() + row * panels.width;
    for (int64_t at = RoundUp(size, kLanes); at < panels.width; at += kLanes) Store(to + at, F32{});
    ForVectors(size, [&](int64_t at, int count) { Store(to + at, Load(from + at, count)); });
  }
}

template <class T>
void UnpackRows(const Panels& panels, const float* packed, int64_t parts, int64_t part_stride,
                int64_t panel, Range rows, const Buffers& buffers) {
  const Columns columns(panels, panel);
  const int64_t size = columns.range.size();
  const auto add_up = [&](int64_t row, T* to) {
    const float* from = packed + panel * panels.panel_size() + row * panels.width;
    ForVectors(size, [&](int64_t at, int count) {
      F32 sum = Load(from + at);
      for (int64_t part = 1; part < parts; ++part) sum += Load(from + part * part_stride + at);
      Store(to + at, sum, count);
    });
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    T* to = static_cast<T*>(buffers.result) + panels.row_index.Offset(row);
    T sums[kWidestPanel];
    add_up(row, columns.contiguous ? to + columns.offsets[0] : sums);
    for (int64_t column = 0; column < size && !columns.contiguous; ++column) {
      to[columns.offsets[column]] = sums[column];
    }
  }
  if (buffers.bias_grad && rows.begin == 0) {
    add_up(panels.padded_rows - 1, static_cast<T*>(buffers.bias_grad) + columns.range.begin);
  }
}

}  // namespace

template <Isa kTarget>
void PanelLoops<kTarget>::Pack(const Panels& panels, DType dtype, const void* filter, int64_t panel,
                               Range rows, float* packed) {
  WithFloatType(dtype, [&]<class T>(T) { PackRows<T>(panels, filter, panel, rows, packed); });
}

template <Isa kTarget>
void PanelLoops<kTarget>::Unpack(const Panels& panels, DType dtype, const float* packed,
                                 int64_t parts, int64_t part_stride, int64_t panel, Range rows,
                                 const Buffers& buffers) {
  WithFloatType(dtype, [&]<class T>(T) {
    UnpackRows<T>(panels, packed, parts, part_stride, panel, rows, buffers);
  });
}

template struct PanelLoops<kIsa>;

}  // namespace jax_mkl::conv
