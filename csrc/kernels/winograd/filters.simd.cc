#include <algorithm>

#include "kernels/winograd/algebra_simd.h"
#include "kernels/winograd/transforms.h"
#include "runtime/transpose_simd.h"

namespace jax_mkl::winograd {
namespace {

using namespace simd;

// Up to a vector's worth of terms, by as many channels.
struct Piece {
  int64_t offset;  // In the plain filter.
  float* points;
  int terms, channels;
};

// A piece's weights by tap and term, with the channels in the lanes.
using Weights = std::array<F32, kLanes>[kTaps];

template <class Body>
JAX_MKL_INLINE void ForPieces(const Tiling& tiling, Range terms, Range channels, Matrices matrices,
                              const Body& body) {
  const auto count = [](int64_t left) { return static_cast<int>(std::min<int64_t>(left, kLanes)); };
  tiling.ForDepthTaps(terms, [&](int64_t depth_tap, Range patched, int64_t first) {
    const int64_t origin = tiling.filter_origin + depth_tap * kTaps * tiling.tap_stride;
    for (int64_t term = patched.begin; term < patched.end; term += kLanes) {
      float* row = matrices.data + (first + term - patched.begin) * matrices.row_stride;
      for (int64_t at = channels.begin; at < channels.end; at += kLanes) {
        body(Piece{origin + term * tiling.patched_stride + at * tiling.tiled_stride,
                   row + (at - channels.begin), count(patched.end - term),
                   count(channels.end - at)});
      }
    }
  });
}

// Fetches one of the rows or columns of the piece that has the next terms. Pieces have more rows
// than the processor's own prefetchers follow.
class Lookahead {
 public:
  JAX_MKL_INLINE Lookahead(const Tiling& tiling, const void* filter, int64_t size, Piece piece)
      : filter_(filter),
        start_((piece.offset + kLanes * tiling.patched_stride) * size),
        line_stride_(std::max(tiling.patched_stride, tiling.tiled_stride) * size),
        tap_stride_(tiling.tap_stride * size) {}

  JAX_MKL_INLINE void Fetch(int line) const {
    for (int tap = 0; tap < kTaps; ++tap) {
      Prefetch(filter_, start_ + line * line_stride_ + tap * tap_stride_);
    }
  }

 private:
  const void* filter_;
  int64_t start_, line_stride_, tap_stride_;
};

template <class T>
[[gnu::noinline]] void Read(const Tiling& tiling, const T* filter, const Piece piece,
                            Weights& weights) {
  const int64_t term_stride = tiling.patched_stride, channel_stride = tiling.tiled_stride;
  for (int tap = 0; tap < kTaps; ++tap) {
    const T* from = filter + piece.offset + tap * tiling.tap_stride;
    if (channel_stride == 1) {
      for (int i = 0; i < piece.terms; ++i) {
        weights[tap][i] = Load(from + i * term_stride, piece.channels);
      }
    } else if (term_stride == 1) {
      std::array<F32, kLanes> square;
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        square[j] = j < piece.channels ? Load(from + j * channel_stride, piece.terms) : F32{};
      }
      Transpose(square);
      weights[tap] = square;
    } else {
      T picked[kLanes][kLanes];
      for (int j = 0; j < piece.channels; ++j) {
        for (int i = 0; i < piece.terms; ++i) {
          picked[i][j] = from[i * term_stride + j * channel_stride];
        }
      }
      for (int i = 0; i < piece.terms; ++i) weights[tap][i] = Load(picked[i], piece.channels);
    }
  }
}

template <class T>
[[gnu::noinline]] void Write(const Tiling& tiling, const Weights& weights, const Piece piece,
                             T* filter) {
  const int64_t term_stride = tiling.patched_stride, channel_stride = tiling.tiled_stride;
  for (int tap = 0; tap < kTaps; ++tap) {
    T* to = filter + piece.offset + tap * tiling.tap_stride;
    if (channel_stride == 1) {
      for (int i = 0; i < piece.terms; ++i) {
        Store(to + i * term_stride, weights[tap][i], piece.channels);
      }
      continue;
    }
    T rounded[kLanes][kLanes];
    for (int i = 0; i < piece.terms; ++i) Store(rounded[i], weights[tap][i]);
    for (int j = 0; j < piece.channels; ++j) {
      for (int i = 0; i < piece.terms; ++i)
        to[i * term_stride + j * channel_stride] = rounded[i][j];
    }
  }
}

}  // namespace

template <Isa kTarget>
void FilterLoops<kTarget>::FromFilter(const Tiling& tiling, const void* filter, Range terms,
                                      Range channels, Matrices to) {
  ForPieces(tiling, terms, channels, to, [&tiling, filter, to](const Piece piece) {
    Weights weights;
    WithFloatType(tiling.dtype,
                  [&]<class T>(T) { Read(tiling, static_cast<const T*>(filter), piece, weights); });
    const int64_t stride = to.point_stride;
    const Lookahead lookahead(tiling, filter, SizeOf(tiling.dtype), piece);
    for (int term = 0; term < piece.terms; ++term) {
      lookahead.Fetch(term);
      float* points = piece.points + term * to.row_stride;
      AlongBothAxes<3, kPatch>(
          [&](int tap) JAX_MKL_INLINE_LAMBDA { return weights[tap][term]; }, kFromFilter,
          [&](int point, F32 value)
              JAX_MKL_INLINE_LAMBDA { Store(points + point * stride, value); });
    }
  });
}

template <Isa kTarget>
void FilterLoops<kTarget>::ToFilter(const Tiling& tiling, Matrices from, Range terms,
                                    Range channels, DType dtype, void* filter) {
  ForPieces(tiling, terms, channels, from, [&](const Piece piece) {
    Weights weights;
    const int64_t stride = from.point_stride;
    const Lookahead lookahead(tiling, filter, SizeOf(dtype), piece);
    for (int term = 0; term < piece.terms; ++term) {
      lookahead.Fetch(term);
      const float* points = piece.points + term * from.row_stride;
      AlongBothAxes<kPatch, 3>(
          [&](int point) JAX_MKL_INLINE_LAMBDA { return Load(points + point * stride); }, kToFilter,
          [&](int tap, F32 value) JAX_MKL_INLINE_LAMBDA { weights[tap][term] = value; });
    }
    WithFloatType(dtype,
                  [&]<class T>(T) { Write(tiling, weights, piece, static_cast<T*>(filter)); });
  });
}

template <Isa kTarget>
void FilterLoops<kTarget>::AddParts(const float* from, int64_t parts, int64_t stride,
                                    Range elements, DType dtype, void* to) {
  WithFloatType(dtype, [&]<class T>(T) {
    ForVectors(elements.size(), [&](int64_t index, int count) {
      const int64_t at = elements.begin + index;
      F32 sum = Load(from + at, count);
      for (int64_t part = 1; part < parts; ++part) sum += Load(from + part * stride + at, count);
      Store(static_cast<T*>(to) + at, sum, count);
    });
  });
}

template struct FilterLoops<kIsa>;

}  // namespace jax_mkl::winograd
