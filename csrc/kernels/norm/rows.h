// Layer norm, RMS norm, softmax and sums of exponentials, which work along the last axis. A row is
// read from memory once and stays in cache for the passes that follow.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/array.h"
#include "runtime/machine.h"

namespace jax_mkl::norm {

// Short rows go through each pass in blocks, so that one's sums need not wait for another's.
inline constexpr int64_t kMostBlockRows = kMostLanes;
inline int64_t BlockRows(int64_t length) {
  // A block stays in the first-level cache, with its gradient, its result and the parameters.
  const int64_t floats = ThisMachine().l1_bytes / 6 / int64_t{sizeof(float)};
  return std::clamp<int64_t>(floats / length, 1, kMostBlockRows);
}

// One task's rows.
struct Rows {
  DType dtype;
  int64_t length;
  int64_t begin = 0, end = 0;
  const void* x = nullptr;  // For softmax's gradient, its output.
  const void* dy = nullptr;
  void* out = nullptr;
};

struct RowNorm {
  bool centred;  // False for RMS norm.
  float epsilon;
  const float* scale;
  const float* bias;
};

template <Isa>
struct RowLoops {
  static void Normalize(const Rows& rows, const RowNorm& norm);
  // Adds to `dscale` and `dbias`.
  static void NormalizeBackward(const Rows& rows, const RowNorm& norm, float* dscale, float* dbias);
  // Half types need `block`, of BlockRows(length) * length floats.
  static void Softmax(const Rows& rows, float* block);
  static void SoftmaxBackward(const Rows& rows);
  // These two take float32, and one number for each of all rows in `shifts`, `sums` and `factors`.
  static void SumExponentials(const Rows& rows, const float* shifts, float* sums);
  static void ScaleExponentials(const Rows& rows, const float* shifts, const float* factors);
};

}  // namespace jax_mkl::norm
