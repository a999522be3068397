// Page faults can cost more than a kernel, so scratch memory is reused and outputs get huge pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/guard.h"

namespace jax_mkl {

// The most scratch memory that is kept between calls.
inline constexpr int64_t kScratchCapacity = int64_t{256} << 20;

// Uninitialised, 64-byte-aligned memory, borrowed from a process-wide store until destruction.
// Take it once per call, outside parallel loops: `parts` gives each worker a piece of its own.
// Under JAX_MKL_GUARD=1 each part is poisoned and lies between guard pages.
class Scratch {
 public:
  // Throws std::bad_alloc when the memory cannot be had.
  explicit Scratch(int64_t bytes_per_part, int64_t parts = 1);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T = std::byte>
  T* get(int64_t part = 0) const {
    return reinterpret_cast<T*>(data_ + part * stride_);
  }

 private:
  std::byte* data_ = nullptr;
  int64_t capacity_ = 0;
  int64_t stride_ = 0;
  std::unique_ptr<Fenced> fenced_;
};

int64_t ScratchBytesKept();

// Asks for huge pages behind a large buffer that is about to be written. Only ever a hint, which
// JAX_MKL_HUGE_PAGES=0 turns off.
void AdviseHugePages(void* data, int64_t bytes);

// Whether a result is best written past the cache: it is too large to stay there, and its pages are
// already mapped. A fresh page is cleared through the cache, where ordinary stores then find it.
bool WorthStreaming(const void* data, int64_t bytes);

}  // namespace jax_mkl
