// The 36 matrix products.
#pragma once

#include "kernels/winograd/tiles.h"
#include "runtime/isa.h"

namespace jax_mkl::winograd {

// The rows of a product that the registers hold.
inline constexpr int64_t kRegisterRows = 6;

// A factor that is not in cache yet, and is followed in memory by that of the next products.
enum class Streamed { kNeither, kA, kB };

// c = a * b, or c += a * b, for each point. Columns are computed up to a whole vector.
struct Products {
  Matrices a, b, c;
  int64_t rows, depth, columns;
  bool transposes_a, accumulates;
  Streamed streamed;
};

template <Isa>
struct ProductLoops {
  static void Multiply(const Products& products);
};

}  // namespace jax_mkl::winograd
