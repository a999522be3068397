// Everything is a minimum here: flipping some bits of each element turns the order round.
#include "kernels/extrema/loops.h"

#include <array>
#include <limits>

#include "runtime/machine.h"
#include "runtime/simd.h"

namespace jax_mkl::extrema {
namespace {

using namespace simd;

constexpr int64_t kLookahead = 4096;
// Rows that are taken in between a load and a store of the running minima.
constexpr int64_t kRowsAtOnce = 4;

// Calls body(offset, rows, stride, width) for the parts of one group that a tile covers.
template <class Body>
JAX_MKL_INLINE void ForStrips(const Problem& problem, const Tile& tile, int64_t group,
                              const Body& body) {
  const int64_t start = problem.groups.Offset(group) + tile.columns.begin;
  const int fold_bits = std::countr_zero(static_cast<uint64_t>(problem.fold));
  int64_t matrix = tile.rows.begin == 0 ? 0 : tile.rows.begin / problem.rows;
  int64_t row = tile.rows.begin - matrix * problem.rows;
  for (int64_t left = tile.rows.size(); left > 0; ++matrix, row = 0) {
    int64_t offset = start + problem.matrices.Offset(matrix) + row * problem.columns;
    int64_t rows = std::min(left, problem.rows - row);
    left -= rows;
    while (rows > 0) {  // Whole folds, then what is left as one shorter row.
      const int64_t side_by_side = std::min(rows, problem.fold);
      const int64_t count = std::max<int64_t>(rows >> fold_bits, 1);
      body(offset, count, problem.fold * problem.columns, side_by_side * tile.columns.size());
      offset += count * side_by_side * problem.columns;
      rows -= count * side_by_side;
    }
  }
}

// The floats that simd.h has vectors for.
template <class T>
struct VectorAccess {
  using Wide = float;
  using Value = F32;
  static constexpr int kWidth = kLanes;

  static JAX_MKL_INLINE F32 Fill(float value) { return Splat(value); }
  static JAX_MKL_INLINE F32 Flip(F32 v, bool flips) {
    return (F32)((U32)v ^ (uint32_t{flips} << 31));
  }
  template <class U>
  static JAX_MKL_INLINE F32 Get(const U* from, int count = kLanes) {
    return Load(from, count);
  }
  template <class U>
  static JAX_MKL_INLINE void Put(U* to, F32 v, int count = kLanes) {
    Store(to, v, count);
  }
  static JAX_MKL_INLINE F32 First(int count, F32 v, F32 otherwise) {
    return count == kLanes ? v : Iota() < count ? v : otherwise;
  }
  static JAX_MKL_INLINE void Write(const Writer& writer, T* to, F32 v, int count) {
    writer.Put(to, v, count);
  }
  template <class Body>
  static JAX_MKL_INLINE void For(int64_t size, const Body& body) {
    ForVectors(size, body);
  }
};

// float64, one at a time.
template <class T>
struct ScalarAccess {
  using Wide = T;
  using Value = T;
  static constexpr int kWidth = 1;

  static JAX_MKL_INLINE T Fill(T value) { return value; }
  static JAX_MKL_INLINE T Flip(T v, bool flips) { return flips ? -v : v; }
  static JAX_MKL_INLINE T Get(const T* from, int = 1) { return *from; }
  static JAX_MKL_INLINE void Put(T* to, T v, int = 1) { *to = v; }
  static JAX_MKL_INLINE T First(int, T v, T) { return v; }
  static JAX_MKL_INLINE void Write(const Writer&, T* to, T v, int) { *to = v; }
  template <class Body>
  static JAX_MKL_INLINE void For(int64_t size, const Body& body) {
    for (int64_t i = 0; i < size; ++i) body(i, 1);
  }
};

template <class T>
using Access = std::conditional_t<std::is_same_v<T, double>, ScalarAccess<T>, VectorAccess<T>>;

// A minimum so far, and how many elements equal it. NaN stays, and spoils only the count.
template <class V>
struct Tally {
  V least, ties;

  JAX_MKL_INLINE void Take(V v, V weight) {
    ties = v == least ? ties + weight : ties;
    ties = v < least ? weight : ties;
    least = v < least ? v : least;
    least = v != v ? v : least;
  }
};

template <class T, bool kCounts>
void ReduceFloats(const Problem& problem, const ReduceBuffers& buffers, const Tile& tile) {
  using A = Access<T>;
  using Wide = typename A::Wide;
  using V = typename A::Value;
  const V infinity = A::Fill(std::numeric_limits<Wide>::infinity()), one = A::Fill(1);
  const V nan = A::Fill(std::numeric_limits<Wide>::quiet_NaN());
  const auto* x = static_cast<const T*>(buffers.x);
  const auto* weights = static_cast<const Wide*>(buffers.x_counts);
  const bool flips = problem.largest;
  const int64_t columns = tile.columns.size(), folded = columns * problem.fold;

  // Whole vectors are read and written here, and the lanes past a strip's end see infinity with
  // no weight, which changes nothing.
  alignas(kCacheLineBytes) Wide least[kWidestTile + kLanes], ties[kWidestTile + kLanes];
  const auto load = [&](int64_t i) JAX_MKL_INLINE_LAMBDA {
    return Tally<V>{A::Get(least + i), kCounts ? A::Get(ties + i) : V{}};
  };
  const auto store = [&](int64_t i, Tally<V> tally) JAX_MKL_INLINE_LAMBDA {
    A::Put(least + i, tally.least);
    if constexpr (kCounts) A::Put(ties + i, tally.ties);
  };

  for (int64_t group = tile.groups.begin; group < tile.groups.end; ++group) {
    for (int64_t i = 0; i < folded; i += A::kWidth) store(i, {infinity, V{}});
    ForStrips(
        problem, tile, group,
        [&](int64_t offset, int64_t rows, int64_t stride, int64_t width) JAX_MKL_INLINE_LAMBDA {
          const int64_t ahead = width == stride ? kLookahead : kRowsAtOnce * stride * sizeof(T);
          for (; rows > 0; rows -= kRowsAtOnce, offset += kRowsAtOnce * stride) {
            A::For(width, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
              Tally<V> tally = load(i);
              for (int64_t row = 0; row < std::min(rows, kRowsAtOnce); ++row) {
                const int64_t at = offset + row * stride + i;
                Prefetch(x + at, ahead);
                const V weight = kCounts && weights ? A::Get(weights + at, count) : one;
                tally.Take(A::First(count, A::Flip(A::Get(x + at, count), flips), infinity),
                           A::First(count, weight, V{}));
              }
              store(i, tally);
            });
          }
        });
    for (int64_t half = folded / 2; half >= columns; half /= 2) {
      if constexpr (A::kWidth > 1) {
        if (2 * half <= kLanes) {  // The rest is done in one register.
          Tally<V> tally = load(0);
          for (; half >= columns; half /= 2) {
            const I32 upper = (Iota() + static_cast<int>(half)) & (kLanes - 1);
            tally.Take(Permute(tally.least, V{}, upper), Permute(tally.ties, V{}, upper));
          }
          store(0, tally);
          break;
        }
      }
      A::For(half, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
        Tally<V> tally = load(i);
        const Tally<V> other = load(half + i);
        tally.Take(A::First(count, other.least, infinity), A::First(count, other.ties, V{}));
        store(i, tally);
      });
    }
    const int64_t out = group * problem.columns + tile.columns.begin;
    A::For(columns, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
      const Tally<V> tally = load(i);
      A::Put(static_cast<T*>(buffers.y) + out + i, A::Flip(tally.least, flips), count);
      if constexpr (kCounts) {
        A::Put(static_cast<Wide*>(buffers.y_counts) + out + i,
               tally.least != tally.least ? nan : tally.ties, count);
      }
    });
  }
}

// T is signed, and `flip` maps the order that is wanted onto its own. The compiler vectorises this.
template <class T>
void ReduceIntegers(const Problem& problem, const ReduceBuffers& buffers, const Tile& tile,
                    bool is_signed) {
  using Limits = std::numeric_limits<T>;
  const T flip = static_cast<T>((is_signed ? 0 : Limits::min()) ^ (problem.largest ? -1 : 0));
  const int64_t columns = tile.columns.size(), folded = columns * problem.fold;
  alignas(kCacheLineBytes) T least[kWidestTile];
  for (int64_t group = tile.groups.begin; group < tile.groups.end; ++group) {
    std::fill_n(least, folded, Limits::max());
    ForStrips(problem, tile, group,
              [&](int64_t offset, int64_t rows, int64_t stride, int64_t width)
                  JAX_MKL_INLINE_LAMBDA {
                    for (int64_t row = 0; row < rows; ++row) {
                      const T* x = static_cast<const T*>(buffers.x) + offset + row * stride;
                      for (int64_t i = 0; i < width; ++i) {
                        least[i] = std::min(least[i], static_cast<T>(x[i] ^ flip));
                      }
                    }
                  });
    for (int64_t half = folded / 2; half >= columns; half /= 2) {
      for (int64_t i = 0; i < half; ++i) least[i] = std::min(least[i], least[half + i]);
    }
    T* y = static_cast<T*>(buffers.y) + group * problem.columns + tile.columns.begin;
    for (int64_t i = 0; i < columns; ++i) y[i] = static_cast<T>(least[i] ^ flip);
  }
}

template <class T>
void SpreadFloats(const Problem& problem, const SpreadBuffers& buffers, const Tile& tile) {
  using A = Access<T>;
  using Wide = typename A::Wide;
  using V = typename A::Value;
  const Writer writer{buffers.streams, kLookahead};
  const int64_t columns = tile.columns.size(), folded = columns * problem.fold;
  alignas(kCacheLineBytes) Wide extremes[kWidestTile + kLanes], shares[kWidestTile + kLanes];
  for (int64_t group = tile.groups.begin; group < tile.groups.end; ++group) {
    const int64_t out = group * problem.columns + tile.columns.begin;
    const T* y = static_cast<const T*>(buffers.y) + out;
    const Wide* given = static_cast<const Wide*>(buffers.shares) + out;
    if (columns == 1) {
      const V extreme = A::Get(y, 1);
      for (int64_t i = 0; i < folded; i += A::kWidth) {
        A::Put(extremes + i, A::Fill(std::bit_cast<std::array<Wide, A::kWidth>>(extreme)[0]));
        A::Put(shares + i, A::Fill(*given));
      }
    } else {
      A::For(columns, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
        A::Put(extremes + i, A::Get(y + i, count));
        A::Put(shares + i, A::Get(given + i, count));
      });
      for (int64_t filled = columns; filled < folded; filled *= 2) {
        std::copy_n(extremes, filled, extremes + filled);
        std::copy_n(shares, filled, shares + filled);
      }
    }
    ForStrips(problem, tile, group,
              [&](int64_t offset, int64_t rows, int64_t stride, int64_t width)
                  JAX_MKL_INLINE_LAMBDA {
                    const int64_t ahead = width == stride ? kLookahead : stride * sizeof(T);
                    for (int64_t row = 0; row < rows; ++row) {
                      const T* x = static_cast<const T*>(buffers.x) + offset + row * stride;
                      T* dx = static_cast<T*>(buffers.dx) + offset + row * stride;
                      A::For(width, [&](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
                        Prefetch(x + i, ahead);
                        const V extreme = A::Get(extremes + i), share = A::Get(shares + i);
                        const V tied = A::Get(x + i, count) == extreme ? share : V{};
                        A::Write(writer, dx + i, extreme != extreme ? share : tied, count);
                      });
                    }
                  });
  }
  writer.Finish();
}

template <class Body>
JAX_MKL_INLINE void WithAnyFloatType(DType dtype, const Body& body) {
  if (dtype == DType::kF64) return body(double{});
  WithFloatType(dtype, body);
}

}  // namespace

template <Isa kFor>
void Loops<kFor>::Reduce(const Problem& problem, const ReduceBuffers& buffers, const Tile& tile) {
  using enum DType;
  const DType dtype = problem.dtype;
  if (dtype == kI8 || dtype == kU8) {
    ReduceIntegers<int8_t>(problem, buffers, tile, dtype == kI8);
  } else if (dtype == kI16 || dtype == kU16) {
    ReduceIntegers<int16_t>(problem, buffers, tile, dtype == kI16);
  } else if (dtype == kI32 || dtype == kU32) {
    ReduceIntegers<int32_t>(problem, buffers, tile, dtype == kI32);
  } else if (dtype == kI64 || dtype == kU64) {
    ReduceIntegers<int64_t>(problem, buffers, tile, dtype == kI64);
  } else {
    WithAnyFloatType(dtype, [&]<class T>(T) {
      (buffers.y_counts ? ReduceFloats<T, true> : ReduceFloats<T, false>)(problem, buffers, tile);
    });
  }
}

template <Isa kFor>
void Loops<kFor>::Spread(const Problem& problem, const SpreadBuffers& buffers, const Tile& tile) {
  WithAnyFloatType(problem.dtype, [&]<class T>(T) { SpreadFloats<T>(problem, buffers, tile); });
}

template struct Loops<simd::kIsa>;

}  // namespace jax_mkl::extrema
