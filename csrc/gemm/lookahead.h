// Memory that is needed next. The microkernel fetches it while the arithmetic units are busy, at an
// even pace, since a burst of fetches would stall it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/machine.h"

namespace jax_mkl::gemm {

class Lookahead {
 public:
  // Leaves the pieces uninitialised, also where it is a member of an aggregate.
  Lookahead() {}

  // Forgets what is left, and spreads what is added next over this many multiplications.
  void Restart(double work) {
    size_ = next_ = wait = 0;
    work_ = static_cast<int64_t>(work);
  }

  // `count` runs of `bytes`, each `stride` after the one before. They need not be mapped.
  void Add(const void* array, int64_t offset, int64_t bytes, int64_t count = 1,
           int64_t stride = 0) {
    if (stride == bytes) bytes *= std::exchange(count, 1);
    uintptr_t start = reinterpret_cast<uintptr_t>(array) + offset;
    int64_t size = size_;
    for (; count > 0 && bytes > 0 && size < kCapacity; --count, start += stride) {
      const int64_t pieces = std::min(CeilDiv(bytes, kPieceBytes), kCapacity - size);
      for (int64_t i = 0; i < pieces; ++i) pieces_[size++] = start + i * kPieceBytes;
    }
    size_ = size;
    interval_ = work_ / (size + 1);
  }

  // Fetches a piece, and gives the multiplications until the next is due.
  int64_t Fetch() {
    if (next_ == size_) return INT64_MAX / 2;
    const uintptr_t piece = pieces_[next_++];
#pragma GCC unroll 4
    for (int64_t at = 0; at < kPieceBytes; at += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + at), 0, 2);
    }
    return interval_;
  }

  int64_t wait = 0;  // What is left of those.

 private:
  static constexpr int64_t kPieceBytes = 4 * kCacheLineBytes, kCapacity = 2048;

  int64_t size_ = 0, next_ = 0, work_ = 0, interval_ = 0;
  uintptr_t pieces_[kCapacity];
};

}  // namespace jax_mkl::gemm
