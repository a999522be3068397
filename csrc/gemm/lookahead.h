// Memory that is needed next. The microkernel fetches it while the arithmetic units are busy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "runtime/machine.h"

namespace jax_mkl::gemm {

class Lookahead {
 public:
  static constexpr int64_t kPieceBytes = 4 * kCacheLineBytes;

  // Leaves the pieces uninitialised, also where it is a member of an aggregate.
  Lookahead() {}

  static void Fetch(uintptr_t piece) {
#pragma GCC unroll 4
    for (int64_t at = 0; at < kPieceBytes; at += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(piece + at), 0, 2);
    }
  }

  // Forgets what is left, and spreads what is added next over this many multiplications.
  void Restart(double products) {
    size_ = taken_ = 0;
    done_ = 0;
    per_product_ = 1 / std::max(products, 1.0);
  }

  // `count` runs of `bytes`, each `stride` after the one before. They need not be mapped.
  void Add(const void* array, int64_t offset, int64_t bytes, int64_t count = 1,
           int64_t stride = 0) {
    if (stride == bytes) bytes *= std::exchange(count, 1);
    uintptr_t start = reinterpret_cast<uintptr_t>(array) + offset;
    for (; count > 0 && bytes > 0 && size_ < kCapacity; --count, start += stride) {
      for (int64_t at = 0; at < bytes && size_ < kCapacity; at += kPieceBytes) {
        pieces_[size_++] = start + at;
      }
    }
  }

  // The pieces to fetch during the next so many multiplications.
  std::span<const uintptr_t> Take(int64_t products) {
    done_ += products * per_product_;
    const int64_t first = taken_;
    taken_ = std::min(static_cast<int64_t>(done_ * size_), size_);
    return {pieces_ + first, pieces_ + taken_};
  }

 private:
  static constexpr int64_t kCapacity = 2048;

  uintptr_t pieces_[kCapacity];
  int64_t size_ = 0, taken_ = 0;
  double done_ = 0, per_product_ = 0;
};

}  // namespace jax_mkl::gemm
