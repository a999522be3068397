#include "kernels/conv/epilogue_simd.h"
#include "kernels/winograd/algebra_simd.h"
#include "kernels/winograd/transforms.h"

namespace jax_mkl::winograd {
namespace {

using namespace simd;

alignas(64) constexpr std::byte kZeros[kMostChannels * sizeof(float)] = {};

// Some channels of a square of pixels, with zeros in place of those outside the array.
template <class T, int kSide>
struct Square {
  JAX_MKL_INLINE Square(const Image& image, const void* data, const Corner& corner,
                        int64_t depth_tap, int64_t channel) {
    const T* first = static_cast<const T*>(data) + channel;
    image.ForSquare<kSide>(corner, depth_tap, [&](int pixel, int64_t offset, bool inside) {
      pixels[pixel] = inside ? first + offset : reinterpret_cast<const T*>(kZeros);
    });
  }

  const T* pixels[kSide * kSide];
};

template <class T>
[[gnu::noinline]] void TransformPatch(const Square<T, kPatch>& patch, int64_t channels, float* to,
                                      int64_t stride, int64_t next_tile) {
  ForVectors(channels, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
#pragma GCC unroll 36
    for (int pixel = 0; pixel < kPoints; ++pixel) {
      // The next patch has the other columns in common with this one.
      if (pixel % kPatch >= 2) Prefetch(patch.pixels[pixel] + at, next_tile * sizeof(T));
    }
    AlongBothAxes<kPatch, kPatch>(
        [&](int pixel) JAX_MKL_INLINE_LAMBDA { return Load(patch.pixels[pixel] + at, count); },
        kFromPatch,
        [&](int point, F32 value)
            JAX_MKL_INLINE_LAMBDA { Store(to + point * stride + at, value, count); });
  });
}

template <class T>
[[gnu::noinline]] void TransformTile(const Square<T, kTile>& tile, int64_t channels, float* to,
                                     int64_t stride, float* totals) {
  ForVectors(channels, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    const auto read = [&](int pixel)
                          JAX_MKL_INLINE_LAMBDA { return Load(tile.pixels[pixel] + at, count); };
    AlongBothAxes<kTile, kPatch>(read, kFromTile, [&](int point, F32 value) JAX_MKL_INLINE_LAMBDA {
      Store(to + point * stride + at, value);
    });
    if (!totals) return;
    F32 sum{};
    for (int pixel = 0; pixel < kTile * kTile; ++pixel) sum += read(pixel);
    Store(totals + at, Load(totals + at) + sum);
  });
}

// The pixels of a tile that lie inside the result.
struct Kept {
  int count = 0;
  int pixels[kTile * kTile];
  int64_t offsets[kTile * kTile];
};

template <class T>
[[gnu::noinline]] void FinishTile(const float* from, int64_t stride, const Kept& kept,
                                  Range channels, const conv::Finisher<T> finisher,
                                  int64_t next_tile) {
  for (int64_t channel = channels.begin; channel < channels.end; channel += kLanes) {
    F32 sums[kTile * kTile];
    AlongBothAxes<kPatch, kTile>(
        [&](int point) JAX_MKL_INLINE_LAMBDA { return Load(from + point * stride); }, kToTile,
        [&](int pixel, F32 value) JAX_MKL_INLINE_LAMBDA { sums[pixel] = value; });
    from += kLanes;
    const int64_t left = std::min<int64_t>(channels.end - channel, kLanes);
    ForVectors(left, [&](int64_t, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 bias = finisher.Bias(channel, count);
      for (int i = 0, end = kept.count; i < end; ++i) {
        finisher.Prefetch(kept.offsets[i] + channel + next_tile);
        finisher.Store(sums[kept.pixels[i]] + bias, kept.offsets[i] + channel, count);
      }
    });
  }
}

}  // namespace

template <Isa kTarget>
void ImageLoops<kTarget>::FromPatches(const Tiling& tiling, const void* image, Range tiles,
                                      Range terms, Matrices to) {
  WithFloatType(tiling.dtype, [&]<class T>(T) {
    tiling.ForDepthTaps(terms, [&](int64_t tap, Range channels, int64_t first) {
      tiling.ForTiles(tiles, [&](int64_t row, const Corner& corner) {
        TransformPatch<T>({tiling.patched, image, corner, tap, channels.begin}, channels.size(),
                          to.data + row * to.row_stride + first, to.point_stride,
                          kTile * tiling.patched.channels);
      });
    });
  });
}

template <Isa kTarget>
void ImageLoops<kTarget>::FromTiles(const Tiling& tiling, const void* image, Range tiles,
                                    Range channels, Matrices to, float* totals) {
  WithFloatType(tiling.dtype, [&]<class T>(T) {
    tiling.ForTiles(tiles, [&](int64_t row, const Corner& corner) {
      TransformTile<T>({tiling.tiled, image, corner, 0, channels.begin}, channels.size(),
                       to.data + row * to.row_stride, to.point_stride, totals);
    });
  });
}

template <Isa kTarget>
void ImageLoops<kTarget>::ToTiles(const Tiling& tiling, Matrices from, Range tiles, Range channels,
                                  const Problem& problem, const Buffers& buffers) {
  tiling.ForTiles(tiles, [&](int64_t row, const Corner& corner) {
    Kept kept;
    tiling.tiled.ForSquare<kTile>(corner, 0, [&](int pixel, int64_t offset, bool inside) {
      kept.pixels[kept.count] = pixel;
      kept.offsets[kept.count] = offset;
      kept.count += inside;
    });
    WithFloatType(tiling.dtype, [&]<class T>(T) {
      FinishTile<T>(from.data + row * from.row_stride, from.point_stride, kept, channels,
                    {problem, buffers}, kTile * tiling.tiled.channels);
    });
  });
}

template struct ImageLoops<kIsa>;

}  // namespace jax_mkl::winograd
