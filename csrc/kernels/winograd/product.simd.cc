#include "kernels/winograd/product.h"

#include <algorithm>

#include "runtime/simd.h"

namespace jax_mkl::winograd {
namespace {

using namespace simd;

constexpr int kRegisterVectors = kIsa == Isa::kAvx512 ? 4 : 2;

// The part of one product that the registers hold.
struct Block {
  const float *a, *b;
  float* c;
  int64_t a_row_stride, a_depth_stride, b_stride, c_stride, depth;
  bool accumulates;
  intptr_t stream;  // The address that is fetched meanwhile, and how far it moves with each step.
  int64_t stream_step;
};

template <int kRows, int kVectors>
[[gnu::noinline]] void MultiplyBlock(const Block& block) {
  F32 sums[kRows][kVectors] = {};
  const float *a = block.a, *b = block.b;
  const int64_t row_stride = block.a_row_stride, depth_stride = block.a_depth_stride;
  const int64_t b_stride = block.b_stride, stream_step = block.stream_step;
  intptr_t stream = block.stream;
  for (int64_t left = block.depth; left > 0; --left) {
    Prefetch(nullptr, stream);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r * row_stride] * Load(b + v * kLanes);
    }
    a += depth_stride;
    b += b_stride;
    stream += stream_step;
  }

  const bool accumulates = block.accumulates;
  const int64_t c_stride = block.c_stride;
  float* const c = block.c;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      Store(to, accumulates ? Load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

// Finds the vectors first, then the rows.
template <int kRows = kRegisterRows, int kVectors = kRegisterVectors>
JAX_MKL_INLINE void MultiplyUpTo(int64_t rows, int64_t vectors, const Block& block) {
  if constexpr (kVectors > 1 && kRows == kRegisterRows) {
    if (vectors < kVectors) return MultiplyUpTo<kRows, kVectors - 1>(rows, vectors, block);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyUpTo<kRows - 1, kVectors>(rows, vectors, block);
  }
  MultiplyBlock<kRows, kVectors>(block);
}

}  // namespace

template <Isa kTarget>
void ProductLoops<kTarget>::Multiply(const Products& products) {
  const auto [a, b, c, rows, depth, columns, transposes_a, accumulates, streamed] = products;
  const int64_t vectors = CeilDiv(columns, kLanes);
  const int64_t blocks = CeilDiv(rows, kRegisterRows) * CeilDiv(vectors, kRegisterVectors);

  Block block{};
  block.a_row_stride = transposes_a ? 1 : a.row_stride;
  block.a_depth_stride = transposes_a ? a.row_stride : 1;
  block.b_stride = b.row_stride;
  block.c_stride = c.row_stride;
  block.depth = depth;
  block.accumulates = accumulates;
  const Matrices& stream = streamed == Streamed::kA ? a : b;
  const bool streams = streamed != Streamed::kNeither;
  block.stream_step =
      streams * std::min<int64_t>(CeilDiv(stream.point_stride * 4, blocks * depth), 64);
  for (int point = 0; point < kPoints; ++point) {
    const float* factor = b.data + point * b.point_stride;
    block.stream =
        reinterpret_cast<intptr_t>(stream.data + (point + streams) * stream.point_stride);
    for (int64_t vector = 0; vector < vectors; vector += kRegisterVectors) {
      block.b = factor + vector * kLanes;
      for (int64_t row = 0; row < rows; row += kRegisterRows) {
        block.a = a.data + point * a.point_stride + row * block.a_row_stride;
        block.c = c.data + point * c.point_stride + row * c.row_stride + vector * kLanes;
        MultiplyUpTo(rows - row, vectors - vector, block);
        block.stream += block.stream_step * depth;
      }
    }
  }
}

template struct ProductLoops<kIsa>;

}  // namespace jax_mkl::winograd
