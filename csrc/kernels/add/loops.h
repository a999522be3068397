// A sum with a clamp. oneDNN's would round int32 and turn NaN into a bound.
#pragma once

#include "runtime/array.h"
#include "runtime/isa.h"

namespace jax_mkl::add {

// An operand's part of a tile. Strides are in elements, and a column's is 0 or 1.
struct Term {
  const void* data;
  int64_t row_stride, column_stride;
};

// Rows of the result that follow each other in memory.
struct Tile {
  Term x, y;
  void* sum;
  int64_t rows, columns;
};

struct Options {
  DType dtype;
  double low, high;
  bool streams;
};

template <Isa>
struct Loops {
  static void Add(const Options& options, Tile tile);
};

}  // namespace jax_mkl::add
