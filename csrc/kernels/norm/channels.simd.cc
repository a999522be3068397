#include "kernels/norm/channels.h"

#include <algorithm>
#include <array>

#include "kernels/norm/sums_simd.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::norm {
namespace {

using namespace simd;

template <size_t kCount>
using Vectors = std::array<F32, kCount>;
template <size_t kCount>
using Pointers = std::array<const float*, kCount>;

// Where a vector lies, and how many of its lanes are elements. `row` counts only with a fold of 1.
struct Place {
  int64_t at, row;
  int count;
};

// A tile whose vectors lie across channels, as lines of `width` columns. The last may be shorter.
struct Band {
  Band(const ChannelShape& shape, const Tile& tile)
      : offset(tile.offset),
        row(tile.row),
        stride(tile.fold * shape.channels * shape.inner),
        width(tile.fold * tile.channels * tile.inner),
        size(tile.rows * tile.channels * tile.inner) {}

  int64_t offset, row, stride, width, size;
};

// Calls visit(channel, column, the tile's rows that the column has).
template <class Visit>
JAX_MKL_INLINE void ForColumns(const Tile& tile, const Visit& visit) {
  const int64_t channels = tile.channels, inner = tile.inner;
  const int64_t lines = tile.rows / tile.fold, rest = tile.rows % tile.fold;
  for (int64_t row = 0; row < tile.fold; ++row) {
    for (int64_t position = 0; position < inner; ++position) {
      const int64_t first = row * channels * inner + position;
      const auto count = static_cast<double>(lines + (row < rest));
      for (int64_t channel = 0; channel < channels; ++channel) {
        visit(channel, first + channel * inner, count);
      }
    }
  }
}

// One coefficient for each column.
[[gnu::noinline]] const float* Spread(const Tile& tile, const float* coefficients, int64_t array) {
  const float* from = coefficients + tile.coefficient;
  if (tile.fold == 1 && tile.inner == 1) return from;
  float* to = tile.columns + array * kMostColumns;
  ForColumns(tile, [&](int64_t channel, int64_t column, double) { to[column] = from[channel]; });
  return to;
}

float* ColumnSums(const Tile& tile, int64_t sum) {
  return tile.columns + (kColumnArrays - 1 - sum) * kMostColumns;
}

[[gnu::noinline]] void AddColumnSums(const Tile& tile, int64_t sum) {
  const float* from = ColumnSums(tile, sum);
  double* to = tile.sums[sum];
  ForColumns(tile, [&](int64_t channel, int64_t column, double) { to[channel] += from[column]; });
}

// Sums, column by column, the kSums vectors that body(place, coefficients) gives.
template <size_t kSums, size_t kCount, class Body>
JAX_MKL_INLINE void SweepBand(const Band band, const Tile& tile, const Pointers<kCount> columns,
                              const Body body) {
  std::array<float*, kSums> sums;
  for (size_t sum = 0; sum != kSums; ++sum) {
    sums[sum] = ColumnSums(tile, sum);
    std::fill_n(sums[sum], band.width, 0.0f);
  }
  const int64_t together = tile.ahead ? kLinesTogether : 2 * kLinesTogether;
  for (int64_t left = band.size, first = 0; left > 0;) {
    const int64_t width = std::min(left, band.width);
    const int64_t lines = left >= together * width ? together : left / width;
    ForVectors(width, [&](int64_t column, int count) JAX_MKL_INLINE_LAMBDA {
      Vectors<kCount> coefficients;
      for (size_t i = 0; i != kCount; ++i) coefficients[i] = Load(columns[i] + column, count);
      Vectors<kSums> totals;
      for (size_t sum = 0; sum != kSums; ++sum) totals[sum] = Load(sums[sum] + column, count);
#pragma GCC unroll 1
      for (int64_t line = first; line < first + lines; ++line) {
        const Place place{band.offset + line * band.stride + column, band.row + line, count};
        const Vectors<kSums> terms = body(place, coefficients);
        for (size_t sum = 0; sum != kSums; ++sum) totals[sum] += terms[sum];
      }
      for (size_t sum = 0; sum != kSums; ++sum) Store(sums[sum] + column, totals[sum], count);
    });
    left -= lines * width;
    first += lines;
  }
}

// Calls visit(channel, the offset of a run of tile.inner elements).
template <class Visit>
JAX_MKL_INLINE void ForRuns(const ChannelShape shape, const Tile tile, const Visit& visit) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      visit(channel, tile.offset + (row * shape.channels + channel) * shape.inner);
    }
  }
}

// Runs body(place, coefficients) over a tile, and sums its kSums results by channel.
template <size_t kSums, size_t kCount, class Body>
JAX_MKL_INLINE void Sweep(const ChannelShape& shape, const Tile& tile, Pointers<kCount> arrays,
                          const Body body) {
  static_assert(kSums + kCount <= kColumnArrays);
  if (tile.fold) {
    for (size_t i = 0; i != kCount; ++i) arrays[i] = Spread(tile, arrays[i], i);
    SweepBand<kSums>(Band(shape, tile), tile, arrays, body);
    for (size_t sum = 0; sum != kSums; ++sum) AddColumnSums(tile, sum);
    return;
  }
  ForRuns(shape, tile, [&](int64_t channel, int64_t run) JAX_MKL_INLINE_LAMBDA {
    Vectors<kCount> coefficients;
    for (size_t i = 0; i != kCount; ++i) {
      coefficients[i] = Splat(arrays[i][tile.coefficient + channel]);
    }
    const auto terms = [&](int64_t offset, int count) JAX_MKL_INLINE_LAMBDA {
      return body(Place{run + offset, 0, count}, coefficients);
    };
    if constexpr (kSums == 0) {
      ForVectors(tile.inner, terms);
    } else {
      const auto sums = Sums<kSums>(tile.inner, terms);
      for (size_t sum = 0; sum != kSums; ++sum) tile.sums[sum][channel] += sums[sum];
    }
  });
}

// Calls body(T{}, fetch), where fetch(an element[, how much further]) prefetches what comes later.
// That takes a good part of the time where the arrays are in cache already.
template <class Body>
JAX_MKL_INLINE void WithElements(const ChannelArrays& arrays, const Tile& tile, const Body& body) {
  if (arrays.dtype == DType::kF32 && tile.ahead == 0) {
    return body(float{}, [](const float*, int64_t = 0) JAX_MKL_INLINE_LAMBDA {});
  }
  WithFloatType(arrays.dtype, [&]<class T>(T) {
    body(T{}, [ahead = tile.ahead](const T* element, int64_t further = 0)
                  JAX_MKL_INLINE_LAMBDA { Prefetch(element, (ahead + further) * sizeof(T)); });
  });
}

JAX_MKL_INLINE F32 FiniteOrZero(F32 v) { return v - v == 0.0f ? v : F32{}; }

[[gnu::noinline]] void AddColumnMoments(const Tile& tile, const float* shifts,
                                        const float* origins) {
  const float *sums = ColumnSums(tile, 0), *squares = ColumnSums(tile, 1);
  ForColumns(tile, [&](int64_t channel, int64_t column, double count) {
    AddMoments(count, double{shifts[column]} - origins[channel], sums[column], squares[column],
               tile.sums[0][channel], tile.sums[1][channel]);
  });
}

// Squares are summed in float32 about a shift, the mean of the first few values of a column or a
// run. Those few hold enough of its variance that little cancels, whatever the mean is.
constexpr int64_t kShiftLines = 8;
constexpr int64_t kShiftElements = 64;

template <class T, class Fetch>
void BandMoments(const ChannelShape& shape, const Tile& tile, const T* x, const float* origins,
                 Fetch fetch) {
  const Band band(shape, tile);
  float* shifts = tile.columns + kMostColumns;
  const int64_t lines = std::min(kShiftLines, tile.rows / tile.fold);
  ForVectors(band.width, [&](int64_t column, int count) JAX_MKL_INLINE_LAMBDA {
    F32 sum{};
    for (int64_t line = 0; line < lines; ++line) {
      sum += Load(x + band.offset + line * band.stride + column, count);
    }
    Store(shifts + column, FiniteOrZero(sum * (1.0f / lines)), count);
  });
  SweepBand<2>(band, tile, Pointers<1>{shifts},
               [=](Place place, Vectors<1> shift) JAX_MKL_INLINE_LAMBDA {
                 const auto [at, row, count] = place;
                 fetch(x + at);
                 const F32 shifted = Load(x + at, count) - shift[0];
                 return Vectors<2>{shifted, shifted * shifted};
               });
  AddColumnMoments(tile, shifts, origins);
}

template <class T, class Fetch>
void RunMoments(const ChannelShape& shape, const Tile& tile, const T* x, const float* origins,
                Fetch fetch) {
  const int64_t few = std::min(kShiftElements, tile.inner);
  const float share = 1.0f / few;
  ForRuns(shape, tile, [&](int64_t channel, int64_t run) JAX_MKL_INLINE_LAMBDA {
    const auto [head] = Sums<1>(few, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      return Vectors<1>{Load(x + run + at, count)};
    });
    const F32 shift = FiniteOrZero(Splat(head * share));
    const auto [sum, squares] =
        Sums<2>(tile.inner, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          fetch(x + run + at);
          const F32 shifted = Load(x + run + at, count) - shift;
          return Vectors<2>{shifted, shifted * shifted};
        });
    AddMoments(tile.inner, double{shift[0]} - origins[channel], sum, squares, tile.sums[0][channel],
               tile.sums[1][channel]);
  });
}

// The backward passes recompute this rather than read a mask, so all must round it alike.
JAX_MKL_INLINE F32 Scaled(F32 centred, F32 gain, F32 bias) {
  return MultiplyAdd(centred, gain, bias);
}

}  // namespace

template <Isa kSet>
void ChannelLoops<kSet>::Moments(const ChannelArrays& arrays, const Tile& tile, float* kept) {
  WithElements(arrays, tile, [&]<class T>(T, auto fetch) {
    const T* x = static_cast<const T*>(arrays.x);
    float* origins = tile.columns;
    const int64_t inner = arrays.shape.inner;
    if (inner == 1) {
      ForVectors(tile.channels, [&](int64_t channel, int count) JAX_MKL_INLINE_LAMBDA {
        Store(origins + channel, FiniteOrZero(Load(x + tile.origin + channel, count)), count);
      });
    } else {
      for (int64_t channel = 0; channel < tile.channels; ++channel) {
        origins[channel] = FiniteOrZero(Load(x + tile.origin + channel * inner, 1))[0];
      }
    }
    if (kept) std::copy_n(origins, tile.channels, kept);
    if (tile.fold) return BandMoments(arrays.shape, tile, x, origins, fetch);
    RunMoments(arrays.shape, tile, x, origins, fetch);
  });
}

template <Isa kSet>
void ChannelLoops<kSet>::Affine(const ChannelArrays& arrays, const Tile& tile) {
  WithElements(arrays, tile, [&]<class T>(T, auto fetch) {
    const T* x = static_cast<const T*>(arrays.x);
    const T* residual = static_cast<const T*>(arrays.residual);
    T* y = static_cast<T*>(arrays.out);
    const int64_t skew = arrays.out_skew;
    WithActivation(arrays.activation, [&](auto function) {
      Sweep<0>(arrays.shape, tile, Pointers<3>{arrays.mean, arrays.gain, arrays.bias},
               [=](Place place, Vectors<3> coefficients) JAX_MKL_INLINE_LAMBDA {
                 const auto [at, row, count] = place;
                 const auto [mean, gain, bias] = coefficients;
                 fetch(x + at);
                 F32 input = Scaled(Load(x + at, count) - mean, gain, bias);
                 if (residual) fetch(residual + at);
                 if (residual) input += Load(residual + at, count);
                 T* const to = y + (at + row * skew);
                 fetch(to);
                 Store(to, function(input), count);
                 return Vectors<0>{};
               });
    });
  });
}

template <Isa kSet>
void ChannelLoops<kSet>::GradSums(const ChannelArrays& arrays, const Tile& tile) {
  WithElements(arrays, tile, [&]<class T>(T, auto fetch) {
    const T* x = static_cast<const T*>(arrays.x);
    const T* dy = static_cast<const T*>(arrays.dy);
    const T* residual = static_cast<const T*>(arrays.residual);
    const T* y = static_cast<const T*>(arrays.y);
    T* out = static_cast<T*>(arrays.out);
    WithActivation(arrays.activation, [&](auto function) {
      Sweep<2>(arrays.shape, tile, Pointers<3>{arrays.mean, arrays.gain, arrays.bias},
               [=](Place place, Vectors<3> coefficients) JAX_MKL_INLINE_LAMBDA {
                 const auto [at, row, count] = place;
                 const auto [mean, gain, bias] = coefficients;
                 fetch(x + at);
                 fetch(dy + at);
                 if (y) fetch(y + at);
                 const F32 centred = Load(x + at, count) - mean;
                 F32 input = y ? Load(y + at, count) : Scaled(centred, gain, bias);
                 if (residual) input += Load(residual + at, count);
                 const F32 g = function.Backward(input, Load(dy + at, count));
                 if (out) Store(out + at, g, count);
                 return Vectors<2>{g, g * centred};
               });
    });
  });
}

template <Isa kSet>
void ChannelLoops<kSet>::InputGrad(const ChannelArrays& arrays, const Tile& tile) {
  WithElements(arrays, tile, [&]<class T>(T, auto fetch) {
    const T* x = static_cast<const T*>(arrays.x);
    const T* dy = static_cast<const T*>(arrays.dy);
    const T* addend = static_cast<const T*>(arrays.addend);
    T* dx = static_cast<T*>(arrays.out);
    const int64_t addend_skew = arrays.addend_skew, skew = arrays.out_skew;
    const int64_t further = tile.ahead / arrays.shape.channels * addend_skew;
    const ClampFunction clamp(arrays.activation);
    const bool corrected = arrays.constant, clamps = static_cast<bool>(arrays.activation);
    const Pointers<5> pointers{arrays.mean, arrays.gain, arrays.bias,
                               corrected ? arrays.constant : arrays.bias,
                               corrected ? arrays.slope : arrays.bias};
    Sweep<0>(arrays.shape, tile, pointers,
             [=](Place place, Vectors<5> coefficients) JAX_MKL_INLINE_LAMBDA {
               const auto [at, row, count] = place;
               const auto [mean, gain, bias, constant, slope] = coefficients;
               fetch(x + at);
               fetch(dy + at);
               const F32 centred = Load(x + at, count) - mean;
               F32 g = Load(dy + at, count);
               if (clamps) g = clamp.Backward(Scaled(centred, gain, bias), g);
               F32 sum = g * gain + (corrected ? centred * slope + constant : F32{});
               if (addend) {
                 const T* const from = addend + (at + row * addend_skew);
                 fetch(from, further);
                 sum += Load(from, count);
               }
               T* const to = dx + (at + row * skew);
               fetch(to);
               Store(to, sum, count);
               return Vectors<0>{};
             });
  });
}

template struct ChannelLoops<simd::kIsa>;

}  // namespace jax_mkl::norm
