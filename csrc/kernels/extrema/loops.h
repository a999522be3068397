// Minima and maxima over any axes. oneDNN's reduction skips NaN, rounds integers to float32 and
// cannot count ties.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/array.h"
#include "runtime/isa.h"
#include "runtime/range.h"

namespace jax_mkl::extrema {

// Axes that are counted through as one, in row-major order.
struct Walk {
  struct Axis {
    int64_t count, stride;
  };
  std::vector<Axis> axes;  // Innermost first.
  int64_t count = 1;

  void AddOuter(Axis axis) {
    axes.push_back(axis);
    count *= axis.count;
  }

  int64_t Offset(int64_t index) const {
    if (axes.empty()) return 0;
    int64_t offset = 0;
    for (size_t axis = 0; axis + 1 < axes.size(); index /= axes[axis++].count) {
      offset += index % axes[axis].count * axes[axis].stride;
    }
    return offset + index * axes.back().stride;
  }
};

// The input is a set of matrices of `rows` by `columns`. A group is those that give one row of the
// result, which holds the extreme of each of their columns.
struct Problem {
  DType dtype;
  bool largest = false;
  Walk groups, matrices;
  int64_t rows = 1, columns = 1;
  // How many short rows are taken side by side, to fill vectors. A power of two.
  int64_t fold = 1;
};

// The most columns in a tile, folded rows included.
inline constexpr int64_t kWidestTile = 2048;

// Rows are counted through all of a group's matrices. With a fold, a tile has all the columns.
struct Tile {
  Range groups, rows, columns;
};

// Counts of ties, and shares of a gradient, are float32, or float64 for float64.
struct ReduceBuffers {
  const void* x;
  const void* x_counts;  // How many ties each element of x stands for. Null means one.
  void* y;
  void* y_counts;  // May be null.
};

struct SpreadBuffers {
  const void *shares, *x, *y;
  void* dx;
  bool streams;
};

template <Isa>
struct Loops {
  static void Reduce(const Problem& problem, const ReduceBuffers& buffers, const Tile& tile);
  // Gives each element its column's share if it equals y or y is NaN, and otherwise 0.
  static void Spread(const Problem& problem, const SpreadBuffers& buffers, const Tile& tile);
};

}  // namespace jax_mkl::extrema
