// Vectors of 32-bit lanes, for *.simd.cc files, which are built once per instruction set.
//
// F32 and I32 are the compiler's vector types: arithmetic, comparisons and `mask ? a : b` work lane
// by lane. Narrow types are widened by Load and rounded by Store. Keep all else in a *.simd.cc file
// in an unnamed namespace, so that the builds stay apart.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/array.h"
#include "runtime/isa.h"

#if JAX_MKL_ISA > 0
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define JAX_MKL_INLINE inline __attribute__((always_inline))
#define JAX_MKL_INLINE_LAMBDA __attribute__((always_inline))

namespace jax_mkl::simd {
namespace {

constexpr Isa kIsa = static_cast<Isa>(JAX_MKL_ISA);
constexpr int kLanes = LanesOf(kIsa);

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::type;

using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;

// What an element of type T is computed in.
template <class T>
using Lane = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

template <class T>
JAX_MKL_INLINE Vector<T> Splat(T value) {
  return value - Vector<T>{};  // Subtracting zero keeps the sign of -0.
}

JAX_MKL_INLINE I32 Iota() {
  I32 lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

JAX_MKL_INLINE F32 ToFloat(I32 v) { return __builtin_convertvector(v, F32); }
JAX_MKL_INLINE I32 Truncate(F32 v) { return __builtin_convertvector(v, I32); }

// The first `count` elements as they are stored, then zeros. Touches no memory past them.
template <class T>
JAX_MKL_INLINE Vector<T> LoadRaw(const void* from, int count) {
  Vector<T> v{};
  if (count == kLanes) {
    std::memcpy(&v, from, sizeof(v));
    return v;
  }
#if JAX_MKL_ISA == 2
  const __mmask16 mask = _bzhi_u32(0xffff, count);
  if constexpr (sizeof(T) == 4) return (Vector<T>)_mm512_maskz_loadu_epi32(mask, from);
  if constexpr (sizeof(T) == 2) return (Vector<T>)_mm256_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(T) == 1) return (Vector<T>)_mm_maskz_loadu_epi8(mask, from);
#elif JAX_MKL_ISA == 1
  if constexpr (sizeof(T) == 4) {
    return (Vector<T>)_mm256_maskload_epi32((const int*)from, (__m256i)(Iota() < count));
  }
#endif
  std::memcpy(&v, from, count * sizeof(T));
  return v;
}

template <class T>
JAX_MKL_INLINE void StoreRaw(void* to, Vector<T> v, int count) {
  if (count == kLanes) return (void)std::memcpy(to, &v, sizeof(v));
#if JAX_MKL_ISA == 2
  const __mmask16 mask = _bzhi_u32(0xffff, count);
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(to, mask, (__m512i)v);
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(to, mask, (__m256i)v);
  if constexpr (sizeof(T) == 1) return _mm_mask_storeu_epi8(to, mask, (__m128i)v);
#elif JAX_MKL_ISA == 1
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskstore_epi32((int*)to, (__m256i)(Iota() < count), (__m256i)v);
  }
#endif
  std::memcpy(to, &v, count * sizeof(T));
}

// The compiler's own conversions between widths take several instructions where one will do.
template <class T>
JAX_MKL_INLINE I32 Widen(Vector<T> v) {
#if JAX_MKL_ISA == 2
  if constexpr (std::is_same_v<T, uint16_t>) return (I32)_mm512_cvtepu16_epi32((__m256i)v);
  if constexpr (std::is_same_v<T, uint8_t>) return (I32)_mm512_cvtepu8_epi32((__m128i)v);
  if constexpr (std::is_same_v<T, int8_t>) return (I32)_mm512_cvtepi8_epi32((__m128i)v);
#elif JAX_MKL_ISA == 1
  if constexpr (std::is_same_v<T, uint16_t>) return (I32)_mm256_cvtepu16_epi32((__m128i)v);
  if constexpr (sizeof(T) == 1) {
    const __m128i bytes = _mm_cvtsi64_si128(std::bit_cast<int64_t>(v));
    return (I32)(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  }
#endif
  return __builtin_convertvector(v, I32);
}

// Keeps the low bits of each lane.
template <class T>
JAX_MKL_INLINE Vector<T> Narrow(I32 v) {
#if JAX_MKL_ISA == 2
  if constexpr (sizeof(T) == 2) return (Vector<T>)_mm512_cvtepi32_epi16((__m512i)v);
  if constexpr (sizeof(T) == 1) return (Vector<T>)_mm512_cvtepi32_epi8((__m512i)v);
#elif JAX_MKL_ISA == 1
  if constexpr (sizeof(T) < 4) {
    const auto low = (__m256i)(v & ((1 << 8 * sizeof(T)) - 1));
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    if constexpr (sizeof(T) == 2) {
      return (Vector<T>)halves;
    } else {
      return std::bit_cast<Vector<T>>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
    }
  }
#endif
  return __builtin_convertvector(v, Vector<T>);
}

JAX_MKL_INLINE F32 FromFloat16(Vector<uint16_t> bits) {
#if JAX_MKL_ISA == 2
  return _mm512_cvtph_ps((__m256i)bits);
#elif JAX_MKL_ISA == 1
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const I32 wide = Widen<uint16_t>(bits);
  const I32 magnitude = wide & 0x7fff;
  const I32 rebias = magnitude >= 0x7c00 ? Splat(224 << 23) : Splat(112 << 23);
  const F32 value =
      magnitude < 0x400 ? ToFloat(magnitude) * 0x1p-24f : (F32)((magnitude << 13) + rebias);
  return (F32)((U32)value | (U32)(wide & 0x8000) << 16);
#endif
}

JAX_MKL_INLINE Vector<uint16_t> ToFloat16(F32 v) {
#if JAX_MKL_ISA == 2
  return (Vector<uint16_t>)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif JAX_MKL_ISA == 1
  return (Vector<uint16_t>)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const U32 magnitude = (U32)v & 0x7fffffff;
  // Floats near 0.5 are spaced as float16's denormals are, so this addition does their rounding.
  const U32 denormal = (U32)((F32)magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  const U32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  U32 bits = (F32)magnitude < 0x1p-14f ? denormal : normal;
  bits = (F32)magnitude >= 65520.0f ? Splat(0x7c00u) : bits;
  bits = v != v ? Splat(0x7e00u) : bits;
  return Narrow<uint16_t>((I32)(bits | ((U32)v >> 16 & 0x8000)));
#endif
}

JAX_MKL_INLINE Vector<uint16_t> ToBFloat16(F32 v) {
  const U32 nearest_even = ((U32)v + 0x7fff + ((U32)v >> 16 & 1)) >> 16;
  return Narrow<uint16_t>((I32)(v != v ? Splat(0x7fc0u) : nearest_even));
}

// Lanes from `count` on are zero.
template <class T>
JAX_MKL_INLINE Vector<Lane<T>> Load(const T* from, int count = kLanes) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return (F32)((U32)Widen<uint16_t>(LoadRaw<uint16_t>(from, count)) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(LoadRaw<uint16_t>(from, count));
  } else if constexpr (sizeof(T) == 4) {
    return LoadRaw<Lane<T>>(from, count);
  } else {
    return Widen<T>(LoadRaw<T>(from, count));
  }
}

// Floats round to nearest even; integers must already fit.
template <class T>
JAX_MKL_INLINE void Store(T* to, Vector<Lane<T>> v, int count = kLanes) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    StoreRaw<uint16_t>(to, ToBFloat16(v), count);
  } else if constexpr (std::is_same_v<T, Float16>) {
    StoreRaw<uint16_t>(to, ToFloat16(v), count);
  } else if constexpr (sizeof(T) == 4) {
    StoreRaw<Lane<T>>(to, v, count);
  } else {
    StoreRaw<T>(to, Narrow<T>(v), count);
  }
}

// Starts fetching what lies `bytes` after `position`, which need not be mapped. Fetching ahead of
// stores matters most: the processor does little of that itself.
JAX_MKL_INLINE void Prefetch(const void* position, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(position) + bytes), 0,
                     2);
}

// Writes one large result, in order. `streams` comes from WorthStreaming, and should be set only
// where the vectors written are whole and aligned; otherwise lines are fetched `ahead` bytes early.
// Call Finish before the task ends.
struct Writer {
  bool streams;
  int64_t ahead;

  template <class T>
  JAX_MKL_INLINE void Put(T* to, Vector<Lane<T>> v, int count = kLanes) const {
#if JAX_MKL_ISA > 0
    if constexpr (std::is_same_v<T, float>) {
      if (streams && count == kLanes && reinterpret_cast<uintptr_t>(to) % sizeof(v) == 0) {
#if JAX_MKL_ISA == 2
        return _mm512_stream_ps(to, v);
#else
        return _mm256_stream_ps(to, v);
#endif
      }
    }
#endif
    Prefetch(to, ahead);
    Store(to, v, count);
  }

  void Finish() const {
#if JAX_MKL_ISA > 0
    if (streams) _mm_sfence();
#endif
  }
};

// Calls body(offset, count) over [0, size): whole vectors, then what is left.
template <class Body>
JAX_MKL_INLINE void ForVectors(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, static_cast<int>(size - offset) & (kLanes - 1));
}

// Lane i of the result is element index[i] of `low` followed by `high`.
template <class V>
JAX_MKL_INLINE V Permute(V low, V high, I32 index) {
#if JAX_MKL_ISA == 2
  return (V)_mm512_permutex2var_ps((__m512)low, (__m512i)index, (__m512)high);
#elif JAX_MKL_ISA == 1
  return index < kLanes ? (V)_mm256_permutevar8x32_ps((__m256)low, (__m256i)index)
                        : (V)_mm256_permutevar8x32_ps((__m256)high, (__m256i)index);
#else
  V picked{};
  for (int lane = 0; lane < kLanes; ++lane) {
    // Not a subscript of a conditional vector, which GCC 12 miscompiles under its sanitizers.
    const int from = index[lane] % kLanes;
    picked[lane] = index[lane] < kLanes ? low[from] : high[from];
  }
  return picked;
#endif
}

template <int kDistance, class V, int... kLane>
JAX_MKL_INLINE V SwapLanes(V v, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(v, v, (kLane ^ kDistance)...);
}

// All lanes combined into one number.
template <int kDistance = kLanes / 2, class V, class Combine>
JAX_MKL_INLINE auto FoldLanes(V v, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    const V swapped = SwapLanes<kDistance>(v, std::make_integer_sequence<int, kLanes>());
    return FoldLanes<kDistance / 2>(combine(v, swapped), combine);
  }
}

JAX_MKL_INLINE bool Any(I32 mask) {
#if JAX_MKL_ISA == 2
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif JAX_MKL_ISA == 1
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

JAX_MKL_INLINE F32 Sqrt(F32 v) {
#if JAX_MKL_ISA == 2
  return _mm512_sqrt_ps(v);
#elif JAX_MKL_ISA == 1
  return _mm256_sqrt_ps(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
#endif
}

// Keeps NaN.
template <class V>
JAX_MKL_INLINE V Clamp(V v, V low, V high) {
  v = v < low ? low : v;
  return v > high ? high : v;
}

// Adds `term` in the lanes whose byte equals `value`. AVX-512 can do so without widening them.
JAX_MKL_INLINE F32 AddWhereByteIs(const uint8_t* bytes, uint8_t value, F32 sum, F32 term,
                                  int count) {
#if JAX_MKL_ISA == 2
  const auto mask =
      _mm_cmpeq_epi8_mask((__m128i)LoadRaw<uint8_t>(bytes, count), _mm_set1_epi8(value));
  return _mm512_mask_add_ps(sum, mask, sum, term);
#else
  return sum + (F32)((Load(bytes, count) == value) & (I32)term);
#endif
}

// Calls body(T{}) with the storage type of a dtype that the caller has checked to be one of these.
template <class Body>
JAX_MKL_INLINE void WithFloatType(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body(float{});
  if (dtype == DType::kBF16) return body(BFloat16{});
  body(Float16{});
}

template <class Body>
JAX_MKL_INLINE void WithFloatOrByteType(DType dtype, const Body& body) {
  if (dtype == DType::kI8) return body(int8_t{});
  if (dtype == DType::kU8) return body(uint8_t{});
  WithFloatType(dtype, body);
}

}  // namespace
}  // namespace jax_mkl::simd
