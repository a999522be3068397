// Reads and writes the workspace, whose width depends on the window, as 32-bit lanes.
#pragma once

#include "kernels/pool/problem.h"
#include "runtime/simd.h"

namespace jax_mkl::pool {
namespace {

class Workspace {
 public:
  Workspace(const Problem& problem, const Buffers& buffers)
      : data_(buffers.workspace), bytes_(problem.workspace_dtype() == DType::kU8) {}

  explicit operator bool() const { return data_ != nullptr; }

  int32_t operator[](int64_t at) const {
    return bytes_ ? static_cast<uint8_t*>(data_)[at] : static_cast<int32_t*>(data_)[at];
  }

  JAX_MKL_INLINE simd::I32 Load(int64_t at, int count) const {
    return bytes_ ? simd::Load(static_cast<uint8_t*>(data_) + at, count)
                  : simd::Load(static_cast<int32_t*>(data_) + at, count);
  }

  JAX_MKL_INLINE void Store(int64_t at, simd::I32 offsets, int count) const {
    if (bytes_) return simd::Store(static_cast<uint8_t*>(data_) + at, offsets, count);
    simd::Store(static_cast<int32_t*>(data_) + at, offsets, count);
  }

 private:
  void* data_;
  bool bytes_;
};

}  // namespace
}  // namespace jax_mkl::pool
