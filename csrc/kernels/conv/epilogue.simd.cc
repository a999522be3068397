#include "kernels/conv/epilogue.h"

#include "kernels/conv/epilogue_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

template <class T>
void FinishTile(const Problem& problem, const Buffers& buffers, const Tile tile) {
  const Finisher<T> finisher(problem, buffers);
  const int64_t channels = problem.result_channels();
  const float* sums = tile.sums;
  for (int64_t pixel = tile.pixels.begin; pixel < tile.pixels.end; ++pixel, sums += tile.stride) {
    const int64_t start = pixel * channels + tile.channels.begin;
    ForVectors(tile.channels.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 bias = finisher.Bias(tile.channels.begin + at, count);
      finisher.Store(Load(sums + at, count) + bias, start + at, count);
    });
  }
}

}  // namespace

template <Isa kTarget>
void EpilogueLoops<kTarget>::Finish(const Problem& problem, const Buffers& buffers,
                                    const Tile& tile) {
  WithFloatType(problem.dtype, [&]<class T>(T) { FinishTile<T>(problem, buffers, tile); });
}

template <Isa kTarget>
void EpilogueLoops<kTarget>::Widen(DType dtype, const void* from, int64_t size, float* to) {
  WithFloatType(dtype, [&]<class T>(T) {
    ForVectors(size, [=](int64_t at, int count) {
      Store(to + at, Load(static_cast<const T*>(from) + at, count), count);
    });
  });
}

template <Isa kTarget>
void EpilogueLoops<kTarget>::SumPixels(DType dtype, const void* from, int64_t pixels,
                                       int64_t channels, void* to) {
  WithFloatType(dtype, [&]<class T>(T) {
    ForVectors(channels, [&](int64_t at, int count) {
      F32 sum{};
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        sum += Load(static_cast<const T*>(from) + pixel * channels + at, count);
      }
      Store(static_cast<T*>(to) + at, sum, count);
    });
  });
}

template struct EpilogueLoops<kIsa>;

}  // namespace jax_mkl::conv
