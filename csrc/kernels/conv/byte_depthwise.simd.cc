#include "kernels/conv/byte_depthwise.h"

#include "runtime/transpose_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

constexpr int kBundle = BundleChannels(kIsa);

// A lane for each channel. Quad q of vector v has the four channels from 16q + 4v on.
using Bundle = std::array<U32, 4>;

// In each quad, the first (kHalf = 0) or the last eight bytes of `a` and `b` in turn.
template <int kHalf, int... kByte>
JAX_MKL_INLINE U8 ZipBytes(U8 a, U8 b, std::integer_sequence<int, kByte...>) {
  return __builtin_shufflevector(
      a, b, (kByte % 2 * kBundle + kByte / 16 * 16 + 8 * kHalf + kByte % 16 / 2)...);
}

// Each lane has its channel's byte of `a` and of `b`, in 16 bits.
JAX_MKL_INLINE Bundle Paired(U8 a, U8 b) {
  constexpr std::make_integer_sequence<int, kBundle> kAll;
  const U8 low = ZipBytes<0>(a, b, kAll), high = ZipBytes<1>(a, b, kAll);
  return {(U32)ZipBytes<0>(low, U8{}, kAll), (U32)ZipBytes<1>(low, U8{}, kAll),
          (U32)ZipBytes<0>(high, U8{}, kAll), (U32)ZipBytes<1>(high, U8{}, kAll)};
}

JAX_MKL_INLINE void StoreInOrder(int32_t* to, const Bundle& sums) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  std::array v{(F32)sums[0], (F32)sums[1], (F32)sums[2], (F32)sums[3]};
#pragma GCC unroll 2
  for (int quads = kQuads; quads > 1; quads /= 2) {
    v = {UnzipQuads<0>(v[0], v[1], kAll), UnzipQuads<0>(v[2], v[3], kAll),
         UnzipQuads<1>(v[0], v[1], kAll), UnzipQuads<1>(v[2], v[3], kAll)};
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) Store(to + i * kLanes, (I32)v[i]);
}

JAX_MKL_INLINE U8 LoadBundle(uintptr_t from, size_t count = kBundle) {
  U8 bytes{};
  std::memcpy(&bytes, reinterpret_cast<const void*>(from), count);
  return bytes;
}

// `read` gives the unsigned bytes at an address.
template <int kPixels, class Read>
JAX_MKL_INLINE void SumBundle(const PixelSpan& span, int64_t offset, const int32_t* weights,
                              int64_t pairs, int32_t* to, int64_t stride, const Read& read) {
  Bundle sums[kPixels];
#pragma GCC unroll 4
  for (int v = 0; v < 4; ++v) {
    for (Bundle& each : sums) each[v] = (U32)Load(weights + v * kLanes);
  }
  const uintptr_t *tap = span.taps, *const end = tap + 2 * pairs;
  do {
    weights += kBundle;
#pragma GCC unroll 2
    for (int r = 0; r < kPixels; ++r) {
      const int64_t at = offset + r * span.step;
      const Bundle values = Paired(read(tap[0] + at), read(tap[1] + at));
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        sums[r][v] += PairSums((I16)values[v], (I16)Load(weights + v * kLanes));
      }
    }
  } while ((tap += 2) != end);
#pragma GCC unroll 2
  for (int r = 0; r < kPixels; ++r) StoreInOrder(to + r * stride, sums[r]);
}

template <uint8_t kSigns>
[[gnu::noinline]] void SumSpan(const PixelSpan span, const PairedWeights weights, int32_t* sums,
                               int64_t stride) {
  const auto whole = [](uintptr_t from) JAX_MKL_INLINE_LAMBDA { return LoadBundle(from) ^ kSigns; };
  const auto careful = [&](uintptr_t from) JAX_MKL_INLINE_LAMBDA {
    if (span.end - from >= kBundle) [[likely]]
      return whole(from);
    return LoadBundle(from, span.end - from) ^ kSigns;
  };
  const int64_t pairs = weights.pairs();
  const auto sum = [&]<int kPixels>(int64_t pixel) JAX_MKL_INLINE_LAMBDA {
    const int32_t* own = weights.data;
    const int64_t offset = pixel * span.step;
    int32_t* const to = sums + pixel * stride;
    int64_t at = 0;
    for (; at + kBundle <= weights.channels; at += kBundle, own += kBundle * (1 + pairs)) {
      SumBundle<kPixels>(span, offset + at, own, pairs, to + at, stride, whole);
    }
    if (at == weights.channels) return;
    SumBundle<kPixels>(span, offset + at, own, pairs, to + at, stride, careful);
  };
  int64_t pixel = 0;
  for (; pixel + 2 <= span.count; pixel += 2) sum.template operator()<2>(pixel);
  if (pixel < span.count) sum.template operator()<1>(pixel);
}

}  // namespace

template <Isa kTarget>
void ByteDepthwiseLoops<kTarget>::Pair(const int8_t* from, int64_t stride, uint8_t zero,
                                       const PairedWeights& weights) {
  const auto [data, taps, channels] = weights;
  const I16 minus_zero = I16{} - static_cast<int16_t>(zero);
  int32_t* to = data;
  for (int64_t at = 0; at < channels; at += kBundle) {
    const auto read = [&](int64_t tap) JAX_MKL_INLINE_LAMBDA {
      if (tap == weights.taps) return U8{};
      const auto first = reinterpret_cast<uintptr_t>(from + tap * stride + at);
      const int64_t left = weights.channels - at;
      return left >= kBundle ? LoadBundle(first) : LoadBundle(first, left);
    };
    int32_t* const start = to;
    Bundle offsets{};
    for (int64_t tap = 0; tap < taps; tap += 2) {
      const Bundle values = Paired(read(tap), read(tap + 1));
      to += kBundle;
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        const I16 pairs = (I16)((U16)values[v] << 8) >> 8;
        Store(to + v * kLanes, (I32)pairs);
        offsets[v] += PairSums(minus_zero, pairs);
      }
    }
    std::memcpy(start, &offsets, sizeof(offsets));
    to += kBundle;
  }
}

template <Isa kTarget>
void ByteDepthwiseLoops<kTarget>::Sum(const PixelSpan& span, const PairedWeights& weights,
                                      int32_t* sums, int64_t stride) {
  (span.dtype == DType::kI8 ? SumSpan<0x80> : SumSpan<0>)(span, weights, sums, stride);
}

template struct ByteDepthwiseLoops<kIsa>;

}  // namespace jax_mkl::conv
