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
  // Leaves the runs uninitialised, also where it is a member of an aggregate.
  Lookahead() {}

  // Forgets what is left, and spreads what is added next over this many multiplications.
  void Restart(double work) {
    size_ = next_ = pieces_ = wait = 0;
    current_ = {};
    work_ = static_cast<int64_t>(work);
  }

  // `count` runs of `bytes`, each `stride` after the one before. They need not be mapped.
  void Add(const void* array, int64_t offset, int64_t bytes, int64_t count = 1,
           int64_t stride = 0) {
    if (stride == bytes) bytes *= std::exchange(count, 1);
    uintptr_t start = reinterpret_cast<uintptr_t>(array) + offset;
    int64_t size = size_, pieces = pieces_;
    for (; count > 0 && bytes > 0 && pieces < kCapacity; --count, start += stride) {
      const int64_t more = std::min(CeilDiv(bytes, kPieceBytes), kCapacity - pieces);
      runs_[size++] = {start, start + more * kPieceBytes};
      pieces += more;
    }
    size_ = size;
    pieces_ = pieces;
    interval_ = work_ / (pieces + 1);
  }

  // Fetches a piece, and gives the multiplications until the next is due.
  int64_t Fetch() {
    if (current_.begin == current_.end) {
      if (next_ == size_) return INT64_MAX / 2;
      current_ = runs_[next_++];
    }
    const uintptr_t piece = std::exchange(current_.begin, current_.begin + kPieceBytes);
#pragma GCC unroll 4
    for (int64_t at = 0; at < kPieceBytes; at += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + at), 0, 2);
    }
    return interval_;
  }

  int64_t wait = 0;  // What is left of those.

 private:
  static constexpr int64_t kPieceBytes = 4 * kCacheLineBytes, kCapacity = 2048;

  struct Run {
    uintptr_t begin, end;  // A whole number of pieces apart.
  };

  int64_t size_ = 0, next_ = 0, pieces_ = 0, work_ = 0, interval_ = 0;
  Run current_ = {};
  Run runs_[kCapacity];
};

}  // namespace jax_mkl::gemm
