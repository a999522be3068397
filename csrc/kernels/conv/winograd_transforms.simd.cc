// With y = A'((G g) * (B' d)), the filter's gradient is G'((A dy) * (B' d)). Each transform here is
// along one axis, and takes a function from an index to a vector.
#include "kernels/conv/winograd_transforms.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

// F(2x2, 3x3). Its coefficients are 1 and 1/2, so it rounds about as well as a direct sum.
constexpr auto kFromSmallPatch = [](const auto& d) JAX_MKL_INLINE_LAMBDA {
  return std::array{d(0) - d(2), d(1) + d(2), d(2) - d(1), d(1) - d(3)};
};
constexpr auto kFromSmallFilter = [](const auto& g) JAX_MKL_INLINE_LAMBDA {
  const F32 ends = g(0) + g(2);
  return std::array{g(0), (ends + g(1)) * 0.5f, (ends - g(1)) * 0.5f, g(2)};
};
constexpr auto kToSmallTile = [](const auto& m) JAX_MKL_INLINE_LAMBDA {
  return std::array{m(0) + m(1) + m(2), m(1) - m(2) - m(3)};
};

// F(4x4, 3x3) evaluates polynomials at 0, ±kNear, ±kFar and infinity. These points have half the
// error of the usual ±1 and ±2, and their powers are exact in float32.
constexpr float kNear = 0.6875f, kNear2 = kNear * kNear, kNear3 = kNear2 * kNear;
constexpr float kFar = 1.5f, kFar2 = kFar * kFar, kFar3 = kFar2 * kFar;
// The denominators of Lagrange's polynomials, inverted.
constexpr float kZeroScale = 1 / (kNear2 * kFar2);
constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
constexpr float kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));

// B'
constexpr auto kFromPatch = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 d0 = at(0), d1 = at(1), d2 = at(2), d3 = at(3), d4 = at(4), d5 = at(5);
  const F32 near_even = d4 - kFar2 * d2, near_odd = d3 - kFar2 * d1;
  const F32 far_even = d4 - kNear2 * d2, far_odd = d3 - kNear2 * d1;
  return std::array{d4 - (kNear2 + kFar2) * d2 + kNear2 * kFar2 * d0,
                    near_even + kNear * near_odd,
                    near_even - kNear * near_odd,
                    far_even + kFar * far_odd,
                    far_even - kFar * far_odd,
                    d5 - (kNear2 + kFar2) * d3 + kNear2 * kFar2 * d1};
};

// G
constexpr auto kFromFilter = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 g0 = at(0), g1 = at(1), g2 = at(2);
  const F32 near_even = kNearScale * g0 + kNearScale * kNear2 * g2;
  const F32 far_even = kFarScale * g0 + kFarScale * kFar2 * g2;
  return std::array{kZeroScale * g0,
                    near_even + kNearScale * kNear * g1,
                    near_even - kNearScale * kNear * g1,
                    far_even + kFarScale * kFar * g1,
                    far_even - kFarScale * kFar * g1,
                    g2};
};

// G'
constexpr auto kToFilter = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 m1 = at(1), m2 = at(2), m3 = at(3), m4 = at(4);
  const F32 near_sum = m1 + m2, far_sum = m3 + m4;
  return std::array{kZeroScale * at(0) + kNearScale * near_sum + kFarScale * far_sum,
                    kNearScale * kNear * (m1 - m2) + kFarScale * kFar * (m3 - m4),
                    at(5) + kNearScale * kNear2 * near_sum + kFarScale * kFar2 * far_sum};
};

// A
constexpr auto kFromTile = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 y0 = at(0), y1 = at(1), y2 = at(2), y3 = at(3);
  const F32 near_even = y0 + kNear2 * y2, near_odd = y1 + kNear2 * y3;
  const F32 far_even = y0 + kFar2 * y2, far_odd = y1 + kFar2 * y3;
  return std::array{y0,
                    near_even + kNear * near_odd,
                    near_even - kNear * near_odd,
                    far_even + kFar * far_odd,
                    far_even - kFar * far_odd,
                    y3};
};

// A'
constexpr auto kToTile = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const F32 m1 = at(1), m2 = at(2), m3 = at(3), m4 = at(4);
  const F32 near_sum = m1 + m2, near_difference = m1 - m2;
  const F32 far_sum = m3 + m4, far_difference = m3 - m4;
  return std::array{at(0) + near_sum + far_sum, kNear * near_difference + kFar * far_difference,
                    kNear2 * near_sum + kFar2 * far_sum,
                    at(5) + kNear3 * near_difference + kFar3 * far_difference};
};

// For bytes, F(4x4, 3x3) takes the points 0, ±1, ±2 and infinity, and 24 times G. All coefficients
// are then whole. A patch's points are at most 100 times a byte, and a filter's 144 times, so they
// fit 16 bits. G's last row leaves a factor of 2 to A'.
constexpr auto kFromBytePatch = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const U16 d0 = at(0), d1 = at(1), d2 = at(2), d3 = at(3), d4 = at(4), d5 = at(5);
  const U16 near_even = d4 - 4 * d2, near_odd = d3 - 4 * d1;
  const U16 far_even = d4 - d2, far_odd = d3 - d1;
  return std::array{4 * (d0 - d2) + far_even, near_even + near_odd,   near_even - near_odd,
                    far_even + 2 * far_odd,   far_even - 2 * far_odd, d5 - d3 - 4 * far_odd};
};
constexpr auto kFromByteFilter = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const U16 g0 = at(0), g1 = at(1), g2 = at(2);
  const U16 near_even = -(4 * (g0 + g2)), far_even = g0 + 4 * g2;
  return std::array{
      6 * g0, near_even - 4 * g1, near_even + 4 * g1, far_even + 2 * g1, far_even - 2 * g1,
      12 * g2};
};
constexpr auto kToIntegerTile = [](const auto& at) JAX_MKL_INLINE_LAMBDA {
  const U32 m1 = at(1), m2 = at(2), m3 = at(3), m4 = at(4);
  const U32 near_sum = m1 + m2, near_difference = m1 - m2;
  const U32 far_sum = m3 + m4, far_difference = m3 - m4;
  return std::array{at(0) + near_sum + far_sum, near_difference + 2 * far_difference,
                    near_sum + 4 * far_sum, near_difference + 8 * far_difference + 2 * at(5)};
};

// Applies a transform of `kFrom` values into `kTo` along both axes of a square.
template <int kFrom, int kTo, class Read, class Transform, class Write>
JAX_MKL_INLINE void AlongBothAxes(const Read& read, const Transform& transform,
                                  const Write& write) {
  std::array<decltype(read(0)), kTo> rows[kFrom];
#pragma GCC unroll 6
  for (int row = 0; row < kFrom; ++row) {
    rows[row] =
        transform([&](int column) JAX_MKL_INLINE_LAMBDA { return read(row * kFrom + column); });
  }
#pragma GCC unroll 6
  for (int column = 0; column < kTo; ++column) {
    const auto values = transform([&](int row) JAX_MKL_INLINE_LAMBDA { return rows[row][column]; });
#pragma GCC unroll 6
    for (int row = 0; row < kTo; ++row) write(row * kTo + column, values[row]);
  }
}

JAX_MKL_INLINE float* MemberOf(const Square& square, int index, int64_t channel) {
  const int64_t offset = channel / 16 * square.line_bytes + channel % 16 * sizeof(float);
  return reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(square.base) + offset +
                                  square.offsets[index]);
}

// The pixels of F(2x2, 3x3) are not fetched ahead here, but during its products.
template <int kFrom, int kTo, class Transform>
void ToPoints(const Square& square, int64_t channels, float* to, int64_t stride) {
  const Square from = square;
  for (int64_t at = 0; at < channels; at += kLanes) {
    AlongBothAxes<kFrom, kTo>(
        [&](int index) JAX_MKL_INLINE_LAMBDA {
          // The next patch has its first two columns in common with this one.
          const bool fetches = kFrom < kTo || (kFrom == 6 && index % kFrom >= 2);
          if (fetches) Prefetch(MemberOf(from, index, at), from.ahead);
          return Load(MemberOf(from, index, at));
        },
        Transform(),
        [&](int point, F32 value)
            JAX_MKL_INLINE_LAMBDA { Store(to + point * stride + at, value); });
  }
}

template <int kFrom, int kTo, class Transform>
bool FromPoints(const float* from, int64_t stride, int64_t channels, const Square& square) {
  const Square to = square;
  F32 poison{}, found{};
  for (int64_t at = 0; at < channels; at += kLanes) {
    poison += std::exchange(found, F32{});
    AlongBothAxes<kFrom, kTo>(
        [&](int point) JAX_MKL_INLINE_LAMBDA { return Load(from + point * stride + at); },
        Transform(),
        [&](int index, F32 value) JAX_MKL_INLINE_LAMBDA {
          // Every point reaches one of the corners.
          const bool corner = index % kTo % (kTo - 1) == 0 && index / kTo % (kTo - 1) == 0;
          if (corner) found += value * 0.0f;
          if (kTo != 2) Prefetch(MemberOf(to, index, at), to.ahead);
          Store(MemberOf(to, index, at), value);
        });
  }
  // The lanes past the last channel hold whatever an earlier call left in the scratch memory.
  poison += LoadRaw<float>(&found, (channels - 1) % kLanes + 1);
  return !Any(poison != poison);
}

// The even or the odd bytes, widened as `Wide`'s elements are signed or not.
template <class Wide, bool kOdd>
JAX_MKL_INLINE U16 HalfOf(U32 steps) {
  return (U16)((Wide)((U16)steps << (kOdd ? 0 : 8)) >> 8);
}

// `widen` makes a half of the 16-bit values from a vector of steps, and `adjust` amends a point.
template <int kFrom, class Transform, class Widen, class Adjust>
JAX_MKL_INLINE void ToBytePoints(const Square from, int64_t channels, const BytePoints to,
                                 const Transform& transform, const Widen& widen,
                                 const Adjust& adjust) {
  const auto half = [&](auto odd) JAX_MKL_INLINE_LAMBDA {
    for (int64_t at = 0; at < channels; at += kLanes) {
      AlongBothAxes<kFrom, 6>(
          [&](int index) JAX_MKL_INLINE_LAMBDA {
            return widen(LoadRaw<uint32_t>(MemberOf(from, index, at), kLanes), odd);
          },
          transform,
          [&](int point, U16 value) JAX_MKL_INLINE_LAMBDA {
            StoreRaw<uint32_t>(to.data + odd * to.odd_offset + point * to.stride + at,
                               (U32)adjust(point, value), kLanes);
          });
    }
  };
  half(std::false_type());
  half(std::true_type());
}

}  // namespace

template <Isa kTarget>
void WinogradLoops<kTarget>::FromBytePatch(const Square& from, int64_t steps, bool is_signed,
                                           uint8_t zero, const BytePoints& to) {
  const U32 signs = Splat<uint32_t>(is_signed ? 0x80808080 : 0);
  // A constant patch is 0 at every point but (1, 1), where it is 36 times that constant.
  const U16 of_zeros = U16{} + static_cast<uint16_t>(36 * zero);
  ToBytePoints<6>(
      from, steps, to, kFromBytePatch,
      [&](U32 bytes, auto odd) JAX_MKL_INLINE_LAMBDA { return HalfOf<U16, odd>(bytes ^ signs); },
      [&](int point, U16 value)
          JAX_MKL_INLINE_LAMBDA { return point == 7 ? value - of_zeros : value; });
}

template <Isa kTarget>
void WinogradLoops<kTarget>::FromByteFilter(const Square& from, int64_t columns,
                                            const BytePoints& to) {
  ToBytePoints<3>(
      from, columns, to, kFromByteFilter,
      [](U32 bytes, auto odd) JAX_MKL_INLINE_LAMBDA { return HalfOf<I16, odd>(bytes); },
      [](int, U16 value) JAX_MKL_INLINE_LAMBDA { return value; });
}

template <Isa kTarget>
bool WinogradLoops<kTarget>::ToIntegerTile(const float* from, int64_t stride, int64_t channels,
                                           const Square& square) {
  // The sums wrap, and come out 24 * 24 = 9 * 64 times too large. The 64 costs their top 6 bits.
  constexpr uint32_t kInverseOfNine = 0x38e38e39;
  static_assert(9 * kInverseOfNine == 1);
  const Square to = square;
  for (int64_t at = 0; at < channels; at += kLanes) {
    AlongBothAxes<6, 4>(
        [&](int point)
            JAX_MKL_INLINE_LAMBDA { return LoadRaw<uint32_t>(from + point * stride + at, kLanes); },
        kToIntegerTile,
        [&](int index, U32 value) JAX_MKL_INLINE_LAMBDA {
          StoreRaw<int32_t>(MemberOf(to, index, at), (I32)(value * kInverseOfNine) >> 6, kLanes);
        });
  }
  return true;
}

template <Isa kTarget>
bool WinogradLoops<kTarget>::HasSmallWeights(const void* line, int64_t rows) {
  // 16 bits hold the sum of two bytes from each of this many rows.
  constexpr int64_t kRun = 64;
  const I16 ones = I16{} + 1;
  for (int column = 0; column < 16; column += kLanes) {
    U32 positive{}, all{};
    for (int64_t first = 0; first < rows; first += kRun) {
      I16 some_positive{}, some{};
      for (int64_t row = first; row < std::min(first + kRun, rows); ++row) {
        const U32 bytes =
            LoadRaw<uint32_t>(static_cast<const uint32_t*>(line) + 16 * row + column, kLanes);
        const I16 even = (I16)HalfOf<I16, false>(bytes), odd = (I16)HalfOf<I16, true>(bytes);
        some_positive += (even > 0 ? even : I16{}) + (odd > 0 ? odd : I16{});
        some += even + odd;
      }
      positive = AddPairSums(positive, some_positive, ones);
      all = AddPairSums(all, some, ones);
    }
    constexpr uint32_t kMost = kMostWinogradWeight;
    if (Any((positive > kMost) | (positive - all > kMost))) return false;
  }
  return true;
}

template <Isa kTarget>
auto WinogradLoops<kTarget>::Forth(Part part, int side) -> ToPoints {
  if (part == Part::kTile) return conv::ToPoints<4, 6, decltype(kFromTile)>;
  if (part == Part::kPatch) {
    return side == 2 ? conv::ToPoints<4, 4, decltype(kFromSmallPatch)>
                     : conv::ToPoints<6, 6, decltype(kFromPatch)>;
  }
  return side == 2 ? conv::ToPoints<3, 4, decltype(kFromSmallFilter)>
                   : conv::ToPoints<3, 6, decltype(kFromFilter)>;
}

template <Isa kTarget>
auto WinogradLoops<kTarget>::Back(Part part, int side) -> FromPoints {
  if (part == Part::kFilter) return conv::FromPoints<6, 3, decltype(kToFilter)>;
  return side == 2 ? conv::FromPoints<4, 2, decltype(kToSmallTile)>
                   : conv::FromPoints<6, 4, decltype(kToTile)>;
}

template struct WinogradLoops<kIsa>;

}  // namespace jax_mkl::conv
