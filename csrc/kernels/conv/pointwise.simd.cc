#include "kernels/conv/pointwise.h"

#include <algorithm>

#include "runtime/activation_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

constexpr int64_t kCacheLine = 64;

// Where the sums of one block of registers go.
struct Destination {
  float* result;
  int64_t stride;
  const float *bias, *residual;
  const Activation* clamp;
  int64_t rows, columns;
};

// While it multiplies, it fetches `lines` lines of the source from `upcoming` on for each row, and
// what the rows below will add and write.
template <int kRows, int kVectors>
[[gnu::noinline]] void MultiplyBlock(const float* source, int64_t depth, const float* panel,
                                     int64_t width, const Destination& to, const float* upcoming,
                                     int64_t lines) {
  const float* rows[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) rows[r] = source + std::min<int64_t>(r, to.rows - 1) * depth;
  F32 sums[kRows][kVectors] = {};
  const int64_t step = CeilDiv(depth, kRows);
  int64_t k = 0;
#pragma GCC unroll 1
  for (int part = 0; part < kRows; ++part) {
    const int64_t below = (kRows + part) * to.stride * sizeof(float);
    for (int v = 0; v < kVectors * kLanes / 16; ++v) {
      Prefetch(to.result, below + v * kCacheLine);
      if (to.residual) Prefetch(to.residual, below + v * kCacheLine);
    }
    int64_t fetched = part * lines * kCacheLine;
    const int64_t last_fetched = fetched + lines * kCacheLine;
    for (const int64_t end = std::min(k + step, depth); k < end; ++k, panel += width) {
      if (fetched < last_fetched) {
        Prefetch(upcoming, fetched);
        fetched += kCacheLine;
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][k] * Load(panel + v * kLanes);
      }
    }
  }

  const Destination own = to;
  const int last_count = static_cast<int>(own.columns - (kVectors - 1) * kLanes);
  const auto for_sums = [&](const auto& body) JAX_MKL_INLINE_LAMBDA {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      if (r >= own.rows) break;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        body(sums[r][v], r * own.stride, v * kLanes, v + 1 < kVectors ? kLanes : last_count);
      }
    }
  };
  if (own.bias) {
    for_sums([&](F32& sum, int64_t, int column, int count)
                 JAX_MKL_INLINE_LAMBDA { sum += Load(own.bias + column, count); });
  }
  if (own.residual) {
    for_sums([&](F32& sum, int64_t row, int column, int count)
                 JAX_MKL_INLINE_LAMBDA { sum += Load(own.residual + row + column, count); });
  }
  if (own.clamp) {
    const ClampFunction clamp(*own.clamp);
    for_sums([&](F32& sum, int64_t, int, int) JAX_MKL_INLINE_LAMBDA { sum = clamp(sum); });
  }
  for_sums([&](F32& sum, int64_t row, int column, int count)
               JAX_MKL_INLINE_LAMBDA { Store(own.result + row + column, sum, count); });
}

// A block's last panel may be narrower than the rest.
template <int kRows, int kVectors>
JAX_MKL_INLINE auto BlockFor(int64_t columns) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return BlockFor<kRows, kVectors - 1>(columns);
  }
  return MultiplyBlock<kRows, kVectors>;
}

template <int kRows, int kVectors>
void MultiplyRows(const Problem& problem, const Buffers& buffers, const PointwiseProduct& product) {
  const int64_t depth = product.depth, width = product.width, channels = problem.result_channels();
  const int64_t panels = CeilDiv(product.channels.size(), width);
  const int64_t lines = CeilDiv(depth * sizeof(float), panels * kCacheLine);
  const auto within = [](const void* array, int64_t offset) {
    return array ? static_cast<const float*>(array) + offset : nullptr;
  };
  for (int64_t row = 0; row < product.pixels.size(); row += kRows) {
    const float* source = product.source + row * depth;
    const int64_t rows = std::min<int64_t>(product.pixels.size() - row, kRows);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t channel = product.channels.begin + panel * width;
      const int64_t columns = std::min(product.channels.end - channel, width);
      const int64_t offset = (product.pixels.begin + row) * channels + channel;
      Destination to{nullptr, panels * width, nullptr, nullptr, nullptr, rows, columns};
      if (product.sums) {
        to.result = product.sums + (row * panels + panel) * width;
      } else {
        to.result = static_cast<float*>(buffers.result) + offset;
        to.stride = channels;
        to.bias = within(buffers.bias, channel);
        to.residual = within(buffers.residual, offset);
        to.clamp = problem.activation ? &problem.activation : nullptr;
      }
      const float* upcoming = source + kRows * (depth + panel * lines * 16);
      BlockFor<kRows, kVectors>(columns)(source, depth, product.panels + panel * depth * width,
                                         width, to, upcoming, lines);
    }
  }
}

}  // namespace

template <Isa kTarget>
void PointwiseLoops<kTarget>::Multiply(const Problem& problem, const Buffers& buffers,
                                       const PointwiseProduct& product) {
  if constexpr (kIsa == Isa::kAvx512) {
    if (product.width > 3 * kLanes) return MultiplyRows<6, 4>(problem, buffers, product);
    MultiplyRows<8, 3>(problem, buffers, product);
  } else {
    MultiplyRows<6, 2>(problem, buffers, product);
  }
}

template struct PointwiseLoops<kIsa>;

}  // namespace jax_mkl::conv
