// What the pooling loops share: the workspace, and the rules for a window's winner.
#pragma once

#include <limits>

#include "kernels/pool/loops.h"
#include "runtime/simd.h"

namespace jax_mkl::pool {
namespace {

using namespace simd;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// As 32-bit lanes, whatever its width in memory.
class Workspace {
 public:
  Workspace(const Problem& problem, const Buffers& buffers)
      : data_(buffers.workspace), bytes_(problem.workspace_dtype() == DType::kU8) {}

  explicit operator bool() const { return data_ != nullptr; }

  int32_t operator[](int64_t at) const {
    return bytes_ ? static_cast<uint8_t*>(data_)[at] : static_cast<int32_t*>(data_)[at];
  }

  JAX_MKL_INLINE I32 Load(int64_t at, int count) const {
    return bytes_ ? simd::Load(static_cast<uint8_t*>(data_) + at, count)
                  : simd::Load(static_cast<int32_t*>(data_) + at, count);
  }

  JAX_MKL_INLINE void Store(int64_t at, I32 offsets, int count) const {
    if (bytes_) Prefetch(static_cast<uint8_t*>(data_) + at, 1024);
    if (bytes_) return simd::Store(static_cast<uint8_t*>(data_) + at, offsets, count);
    simd::Store(static_cast<int32_t*>(data_) + at, offsets, count);
  }

 private:
  void* data_;
  bool bytes_;
};

template <class T>
JAX_MKL_INLINE F32 LoadFloat(const T* from, int count) {
  if constexpr (std::is_integral_v<T>) {
    return ToFloat(Load(from, count));
  } else {
    return Load(from, count);
  }
}

template <class T>
JAX_MKL_INLINE Vector<Lane<T>> FromFloat(F32 v) {
  if constexpr (std::is_integral_v<T>) {
    return Truncate(v);
  } else {
    return v;
  }
}

JAX_MKL_INLINE I32 WithoutClamped(I32 offsets, F32 v, Bounds bounds) {
  const I32 none = Splat(kNoWinner);
  if (bounds.low > -kInfinity) offsets = v > bounds.low ? offsets : none;
  if (bounds.high < kInfinity) offsets = v < bounds.high ? offsets : none;
  return offsets;
}

// Calls body<vectors>(channel, count) over a pixel's channels, several vectors at a time where it
// can.
template <class Body>
JAX_MKL_INLINE void ForChannels(int64_t channels, const Body& body) {
  int64_t channel = 0;
  for (; channel + 4 * kLanes <= channels; channel += 4 * kLanes) {
    body.template operator()<4>(channel, kLanes);
  }
  if (channel + 2 * kLanes <= channels) {
    body.template operator()<2>(channel, kLanes);
    channel += 2 * kLanes;
  }
  ForVectors(channels - channel, [&](int64_t rest, int count) JAX_MKL_INLINE_LAMBDA {
    body.template operator()<1>(channel + rest, count);
  });
}

// NaN beats every number, and nothing beats NaN.
JAX_MKL_INLINE I32 Beats(F32 a, F32 b) { return ~(a <= b) & (b == b); }

// The results of a max-pool, or of a min-pool as the maximum of negated values.
template <class T, bool kTracks>
class Winners {
 public:
  Winners(const Problem& problem, const Buffers& buffers, Bounds bounds, Writer writer)
      : output_(static_cast<T*>(buffers.small)),
        workspace_(problem, buffers),
        writer_(writer),
        bounds_(bounds),
        clamps_(bounds.clamps()),
        sign_(problem.reduction == Reduction::kMin ? INT32_MIN : 0) {}

  JAX_MKL_INLINE F32 Read(const T* from, int count) const {
    return (F32)((I32)LoadFloat(from, count) ^ sign_);
  }

  JAX_MKL_INLINE void Put(int64_t at, F32 best, I32 offset, int count) const {
    best = (F32)((I32)best ^ sign_);
    if (kTracks)
      workspace_.Store(at, clamps_ ? WithoutClamped(offset, best, bounds_) : offset, count);
    if constexpr (std::is_integral_v<T>) {  // Padding alone gives the type's limit.
      best = Clamp(best, Splat<float>(std::numeric_limits<T>::min()),
                   Splat<float>(std::numeric_limits<T>::max()));
    }
    if (clamps_) best = Clamp(best, Splat(bounds_.low), Splat(bounds_.high));
    writer_.Put(output_ + at, FromFloat<T>(best), count);
  }

 private:
  T* output_;
  Workspace workspace_;
  Writer writer_;
  Bounds bounds_;
  bool clamps_;
  int32_t sign_;
};

}  // namespace
}  // namespace jax_mkl::pool
