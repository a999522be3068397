#include "kernels/norm/rows.h"

#include <array>

#include "kernels/norm/sums_simd.h"
#include "runtime/activation_simd.h"

namespace jax_mkl::norm {
namespace {

using namespace simd;

// How far a single pass over the rows fetches ahead.
constexpr int64_t kAheadBytes = 2048;

using PerRow = std::array<float, kMostBlockRows>;

struct Block {
  int64_t offset, rows, length;

  // Calls visit(index in the block, the offset of the row).
  template <class Visit>
  JAX_MKL_INLINE void ForRows(const Visit& visit) const {
    for (int64_t row = 0; row < rows; ++row) visit(row, offset + row * length);
  }

  // Passes that work in cache ask for the next block, or memory would idle during them.
  template <class T>
  JAX_MKL_INLINE void FetchNext(const T* element) const {
    Prefetch(element, rows * length * sizeof(T));
  }
};

template <class Visit>
JAX_MKL_INLINE void ForBlocks(const Rows rows, const Visit& visit) {
  const int64_t step = BlockRows(rows.length);
  for (int64_t row = rows.begin; row < rows.end; row += step) {
    visit(Block{row * rows.length, std::min(step, rows.end - row), rows.length});
  }
}

// A first estimate of each row's mean. The pass that sums squares about it also corrects it.
template <class T>
JAX_MKL_INLINE PerRow Shifts(const Block block, const T* x, bool centred) {
  PerRow shifts{};
  if (!centred) return shifts;
  const float share = 1.0f / block.length;
  block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
    shifts[row] = share * Sums<1>(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
                    return std::array{Load(x + first + at, count)};
                  })[0];
  });
  return shifts;
}

// The normalised value is (x - shift - correction) * inverse_spread.
struct Statistics {
  JAX_MKL_INLINE Statistics(const RowNorm& norm, int64_t length, const PerRow& sums,
                            const PerRow& squares) {
    const float share = 1.0f / length;
    for (int64_t row = 0; row < kMostBlockRows; row += kLanes) {
      const F32 distance = norm.centred ? Load(&sums[row]) * share : F32{};
      const F32 variance = Load(&squares[row]) * share - distance * distance;
      Store(&correction[row], distance);
      Store(&inverse_spread[row], 1.0f / Sqrt((variance < 0.0f ? F32{} : variance) + norm.epsilon));
    }
  }

  PerRow correction, inverse_spread;
};

template <class T>
void NormalizeRows(const Rows& rows, const RowNorm norm) {
  const T* x = static_cast<const T*>(rows.x);
  T* y = static_cast<T*>(rows.out);
  ForBlocks(rows, [&](const Block block) JAX_MKL_INLINE_LAMBDA {
    const PerRow shifts = Shifts(block, x, norm.centred);
    PerRow sums{}, squares{};
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float shift = shifts[row];
      const auto totals = Sums<2>(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(y + first + at);
        const F32 shifted = Load(x + first + at, count) - shift;
        return std::array{shifted, shifted * shifted};
      });
      sums[row] = totals[0], squares[row] = totals[1];
    });
    const Statistics statistics(norm, block.length, sums, squares);
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float shift = shifts[row], correction = statistics.correction[row];
      const float inverse_spread = statistics.inverse_spread[row];
      ForVectors(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(x + first + at);
        const F32 unit = (Load(x + first + at, count) - shift - correction) * inverse_spread;
        Store(y + first + at, unit * Load(norm.scale + at, count) + Load(norm.bias + at, count),
              count);
      });
    });
  });
}

template <class T>
void NormalizeRowsBackward(const Rows& rows, const RowNorm norm, float* dscale, float* dbias) {
  const T* x = static_cast<const T*>(rows.x);
  const T* dy = static_cast<const T*>(rows.dy);
  T* dx = static_cast<T*>(rows.out);
  const float share = 1.0f / rows.length;
  ForBlocks(rows, [&](const Block block) JAX_MKL_INLINE_LAMBDA {
    const PerRow shifts = Shifts(block, x, norm.centred);
    PerRow sums{}, squares{}, g_sums, products;
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float shift = shifts[row];
      const auto totals = Sums<4>(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(dx + first + at);
        const F32 shifted = Load(x + first + at, count) - shift;
        const F32 g = Load(dy + first + at, count) * Load(norm.scale + at, count);
        return std::array{shifted, shifted * shifted, g, g * shifted};
      });
      sums[row] = totals[0], squares[row] = totals[1];
      g_sums[row] = totals[2], products[row] = totals[3];
    });
    const Statistics statistics(norm, block.length, sums, squares);
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float shift = shifts[row], correction = statistics.correction[row];
      const float inverse_spread = statistics.inverse_spread[row];
      const float g_mean = norm.centred ? g_sums[row] * share : 0.0f;
      const float slope = (products[row] * share - correction * g_mean) * inverse_spread;
      ForVectors(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(x + first + at);
        block.FetchNext(dy + first + at);
        const F32 unit = (Load(x + first + at, count) - shift - correction) * inverse_spread;
        const F32 cotangent = Load(dy + first + at, count);
        const F32 g = cotangent * Load(norm.scale + at, count);
        Store(dscale + at, Load(dscale + at, count) + cotangent * unit, count);
        Store(dbias + at, Load(dbias + at, count) + cotangent, count);
        Store(dx + first + at, (g - g_mean - unit * slope) * inverse_spread, count);
      });
    });
  });
}

template <class T>
void SoftmaxRows(const Rows& rows, float* scratch) {
  const T* x = static_cast<const T*>(rows.x);
  T* y = static_cast<T*>(rows.out);
  // A NaN may be missed here: it reaches the whole row through the sum.
  const auto larger = [](F32 a, F32 b) JAX_MKL_INLINE_LAMBDA { return a > b ? a : b; };
  ForBlocks(rows, [&](const Block block) JAX_MKL_INLINE_LAMBDA {
    float* powers = scratch;
    if constexpr (std::is_same_v<T, float>) powers = y + block.offset;
    PerRow peaks, sums;
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      F32 peak = Splat(-INFINITY);
      ForVectors(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        const F32 next = larger(Load(x + first + at, count), peak);
        peak = count == kLanes ? next : Iota() < count ? next : peak;
      });
      peaks[row] = FoldLanes(peak, larger);
    });
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float peak = peaks[row];
      sums[row] = Sums<1>(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(x + first + at);
        block.FetchNext(y + first + at);
        const F32 power = Exp(Load(x + first + at, count) - peak);
        Store(powers + row * block.length + at, power, count);
        return std::array{power};
      })[0];
    });
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float share = 1.0f / sums[row];
      ForVectors(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        Store(y + first + at, Load(powers + row * block.length + at, count) * share, count);
      });
    });
  });
}

template <class T>
void SoftmaxRowsBackward(const Rows& rows) {
  const T* y = static_cast<const T*>(rows.x);
  const T* dy = static_cast<const T*>(rows.dy);
  T* dx = static_cast<T*>(rows.out);
  ForBlocks(rows, [&](const Block block) JAX_MKL_INLINE_LAMBDA {
    PerRow means;
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      means[row] = Sums<1>(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(dx + first + at);
        return std::array{Load(y + first + at, count) * Load(dy + first + at, count)};
      })[0];
    });
    block.ForRows([&](int64_t row, int64_t first) JAX_MKL_INLINE_LAMBDA {
      const float mean = means[row];
      ForVectors(block.length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        block.FetchNext(y + first + at);
        block.FetchNext(dy + first + at);
        const F32 centred = Load(dy + first + at, count) - mean;
        Store(dx + first + at, Load(y + first + at, count) * centred, count);
      });
    });
  });
}

}  // namespace

template <Isa kSet>
void RowLoops<kSet>::Normalize(const Rows& rows, const RowNorm& norm) {
  WithFloatType(rows.dtype, [&]<class T>(T) { NormalizeRows<T>(rows, norm); });
}

template <Isa kSet>
void RowLoops<kSet>::NormalizeBackward(const Rows& rows, const RowNorm& norm, float* dscale,
                                       float* dbias) {
  WithFloatType(rows.dtype,
                [&]<class T>(T) { NormalizeRowsBackward<T>(rows, norm, dscale, dbias); });
}

template <Isa kSet>
void RowLoops<kSet>::Softmax(const Rows& rows, float* block) {
  WithFloatType(rows.dtype, [&]<class T>(T) { SoftmaxRows<T>(rows, block); });
}

template <Isa kSet>
void RowLoops<kSet>::SoftmaxBackward(const Rows& rows) {
  WithFloatType(rows.dtype, [&]<class T>(T) { SoftmaxRowsBackward<T>(rows); });
}

template <Isa kSet>
void RowLoops<kSet>::SumExponentials(const Rows& rows, const float* shifts, float* sums) {
  const int64_t length = rows.length;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* x = static_cast<const float*>(rows.x) + row * length;
    const float shift = shifts[row];
    sums[row] = Sums<1>(length, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      Prefetch(x + at, kAheadBytes);
      return std::array{Exp(Load(x + at, count) - shift)};
    })[0];
  }
}

template <Isa kSet>
void RowLoops<kSet>::ScaleExponentials(const Rows& rows, const float* shifts,
                                       const float* factors) {
  const int64_t length = rows.length;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* x = static_cast<const float*>(rows.x) + row * length;
    float* y = static_cast<float*>(rows.out) + row * length;
    const float shift = shifts[row], factor = factors[row];
    // Part of a vector is slow to store, so a row may run into the next, which is written later.
    const int64_t size = std::min(RoundUp(length, kLanes), (rows.end - row) * length);
    ForVectors(size, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      Prefetch(x + at, kAheadBytes);
      Prefetch(y + at, kAheadBytes);
      Store(y + at, Exp(Load(x + at, count) - shift) * factor, count);
    });
  }
}

template struct RowLoops<simd::kIsa>;

}  // namespace jax_mkl::norm
