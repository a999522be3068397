#include "kernels/conv/rounding.h"

#include "gemm/rounding_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;
using gemm::ForEach;

// Calls body(offset, count, group of vectors). Lanes from `count` on are zero.
template <class Body>
JAX_MKL_INLINE void ForProducts(const FactoredFloats floats, const Body& body) {
  for (int64_t start = 0; start < floats.size; start += floats.period) {
    const float* const from = floats.data + start;
    const int64_t size = std::min(floats.period, floats.size - start);
    gemm::ForVectorGroups(size, [&](int64_t at, int count, auto group) JAX_MKL_INLINE_LAMBDA {
      ForEach(group, [&](F32& v, int more) JAX_MKL_INLINE_LAMBDA {
        v = Load(from + at + more, count) * Load(floats.factors + at + more, count);
      });
      body(start + at, count, group);
    });
  }
}

// Combines a group in pairs, so that few steps wait for the running value.
template <size_t kVectors, class Combine>
JAX_MKL_INLINE F32 Fold(const std::array<F32, kVectors>& group, const Combine& combine) {
  if constexpr (kVectors == 4) {
    return combine(combine(group[0], group[1]), combine(group[2], group[3]));
  }
  return kVectors == 2 ? combine(group[0], group.back()) : group[0];
}

}  // namespace

template <Isa kTarget>
Extremes RoundingLoops<kTarget>::FindExtremes(const FactoredFloats& floats) {
  const auto lesser = [](F32 a, F32 b) JAX_MKL_INLINE_LAMBDA { return a < b ? a : b; };
  const auto greater = [](F32 a, F32 b) JAX_MKL_INLINE_LAMBDA { return a > b ? a : b; };
  F32 low{}, high{};
  ForProducts(floats, [&](int64_t, int, const auto& group) JAX_MKL_INLINE_LAMBDA {
    low = lesser(Fold(group, lesser), low);
    high = greater(Fold(group, greater), high);
  });
  return {FoldLanes(low, lesser), FoldLanes(high, greater)};
}

template <Isa kTarget>
bool RoundingLoops<kTarget>::Round(const FactoredFloats& floats, float scale, uint8_t zero,
                                   uint8_t* to) {
  const gemm::Rounder rounder(DType::kU8, scale, zero, -Activation::kUnbounded,
                              Activation::kUnbounded);
  F32 poison{};
  ForProducts(floats, [&](int64_t at, int count, auto group) JAX_MKL_INLINE_LAMBDA {
    // Zero times what is not finite is NaN.
    F32 zeros{};
    ForEach(group, [&](F32& v, int) JAX_MKL_INLINE_LAMBDA {
      zeros *= v;
      v = rounder.InUnits(v);
    });
    poison += zeros;
    rounder.Store(to + at, group, count);
  });
  return !Any(poison != poison);
}

template struct RoundingLoops<kIsa>;

}  // namespace jax_mkl::conv
