#include "kernels/conv/panels.h"

#include "runtime/transpose_simd.h"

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

  int CountAt(int64_t at) const {
    return static_cast<int>(std::min<int64_t>(range.size() - at, kLanes));
  }

  Range range;
  int64_t offsets[kWidestPanel];
  bool contiguous = true;
};

using Square = std::array<F32, kLanes>;

// Up to a vector's worth of rows: where each starts in the panel and in the plain filter.
struct Rows {
  Rows(const Panels& panels, int64_t first_turn, int64_t end)
      : count(static_cast<int>(std::min<int64_t>(end - first_turn, kLanes))) {
    for (int i = 0; i < count; ++i) {
      const int64_t row = panels.RowAt(first_turn + i);
      packed[i] = row * panels.width;
      plain[i] = panels.row_index.Offset(row);
      contiguous &= plain[i] == plain[0] + i;
    }
  }

  int count;
  int64_t packed[kLanes], plain[kLanes];
  bool contiguous = true;
};

// Zero in the lanes from `count` on.
template <class T>
JAX_MKL_INLINE void Read(const T* filter, const Rows& rows, const Columns& columns, int64_t at,
                         int count, Square& square) {
  const int64_t* offsets = columns.offsets + at;
  if (columns.contiguous) {
    for (int i = 0; i < rows.count; ++i)
      square[i] = Load(filter + rows.plain[i] + offsets[0], count);
  } else if (rows.contiguous) {
    for (int j = 0; j < kLanes; ++j) {
      square[j] = j < count ? Load(filter + rows.plain[0] + offsets[j], rows.count) : F32{};
    }
    Transpose(square);
  } else {
    T picked[kLanes][kLanes];
    for (int i = 0; i < rows.count; ++i) {
      for (int j = 0; j < count; ++j) picked[i][j] = filter[rows.plain[i] + offsets[j]];
    }
    for (int i = 0; i < rows.count; ++i) square[i] = Load(picked[i], count);
  }
}

template <class T>
void PackRows(const Panels& panels, const T* filter, int64_t panel, Range turns, float* packed) {
  const Columns columns(panels, panel);
  for (int64_t turn = turns.begin; turn < turns.end; turn += kLanes) {
    const Rows rows(panels, turn, turns.end);
    for (int64_t at = 0; at < columns.range.size(); at += kLanes) {
      Square square;
      Read(filter, rows, columns, at, columns.CountAt(at), square);
      for (int i = 0; i < rows.count; ++i) Store(packed + rows.packed[i] + at, square[i]);
    }
  }
}

// In either layout of a filter, a gradient's rows or else its columns are contiguous.
template <class T>
void UnpackRows(const Panels& panels, const PanelSums sums, int64_t panel, Range turns,
                const Buffers& buffers) {
  const Columns columns(panels, panel);
  T* filter = static_cast<T*>(buffers.result);
  const auto total = [&](int64_t offset) {
    const float* first = sums.data + (offset - sums.first_row * panels.width);
    F32 sum = Load(first);
    for (int64_t part = 1; part < sums.parts; ++part) sum += Load(first + part * sums.part_stride);
    return sum;
  };
  for (int64_t turn = turns.begin; turn < turns.end; turn += kLanes) {
    const Rows rows(panels, turn, turns.end);
    for (int64_t at = 0; at < columns.range.size(); at += kLanes) {
      const int count = columns.CountAt(at);
      if (columns.contiguous) {
        for (int i = 0; i < rows.count; ++i) {
          T* to = filter + rows.plain[i] + columns.offsets[at];
          Prefetch(to, kWidestPanel * sizeof(T));  // The next panel's part of this row.
          Store(to, total(rows.packed[i] + at), count);
        }
        continue;
      }
      Square square;
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < rows.count ? total(rows.packed[i] + at) : F32{};
      Transpose(square);
      for (int j = 0; j < count; ++j) {
        Store(filter + rows.plain[0] + columns.offsets[at + j], square[j], rows.count);
      }
    }
  }
  if (!buffers.bias_grad || turns.begin > 0) return;
  T* bias_grad = static_cast<T*>(buffers.bias_grad) + columns.range.begin;
  for (int64_t at = 0; at < columns.range.size(); at += kLanes) {
    Store(bias_grad + at, total(panels.panel_size() - panels.width + at), columns.CountAt(at));
  }
}

}  // namespace

template <Isa kTarget>
void PanelLoops<kTarget>::Pack(const Panels& panels, DType dtype, const void* filter, int64_t panel,
                               Range rows, float* packed) {
  WithFloatType(dtype, [&]<class T>(T) {
    PackRows(panels, static_cast<const T*>(filter), panel, rows, packed);
  });
}

template <Isa kTarget>
void PanelLoops<kTarget>::Unpack(const Panels& panels, DType dtype, const PanelSums& sums,
                                 int64_t panel, Range rows, const Buffers& buffers) {
  WithFloatType(dtype, [&]<class T>(T) { UnpackRows<T>(panels, sums, panel, rows, buffers); });
}

template struct PanelLoops<kIsa>;

}  // namespace jax_mkl::conv
