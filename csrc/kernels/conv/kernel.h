// A planned way to compute one instance of a problem.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "kernels/conv/problem.h"
#include "runtime/guard.h"
#include "runtime/range.h"
#include "runtime/threads.h"

namespace jax_mkl::conv {

// A piece of a kernel's scratch memory, with one part for each worker or task that needs its own.
struct Region {
  int64_t offset = 0, stride = 0;
  int64_t bytes = 0;  // Of one part. The rest of the stride is a canary.

  template <class T = float>
  T* in(std::byte* scratch, int64_t part = 0) const {
    return reinterpret_cast<T*>(scratch + offset + part * stride);
  }
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual std::string name() const = 0;
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // `threads` are as many as it was planned for.
  virtual void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const = 0;

  // For scratch memory that was poisoned before Run: whether each part kept to itself.
  bool CanariesIntact(const std::byte* scratch) const {
    return std::ranges::all_of(
        canaries_, [&](int64_t offset) { return IsPoisoned(scratch + offset, canary_bytes_); });
  }

 protected:
  explicit Kernel(int64_t canary_bytes = 0)
      : canary_bytes_(std::max<int64_t>(canary_bytes, Guarding() ? 256 : 0)) {}

  Region Reserve(int64_t bytes, int64_t parts = 1) {
    if (bytes > (int64_t{1} << 46) / parts) throw std::bad_alloc();
    bytes = RoundUp(bytes, 128);
    const Region region{scratch_bytes_, bytes + canary_bytes_, bytes};
    for (int64_t part = 0; canary_bytes_ > 0 && part < parts; ++part) {
      canaries_.push_back(region.offset + part * region.stride + bytes);
    }
    scratch_bytes_ += region.stride * parts;
    return region;
  }

  Region ReserveFloats(int64_t count, int64_t parts = 1) { return Reserve(count * 4, parts); }

 private:
  int64_t scratch_bytes_ = 0, canary_bytes_;
  std::vector<int64_t> canaries_;
};

// None of these takes an empty problem. All but the last give null where they have no fast kernel.
std::unique_ptr<Kernel> PlanOneDnn(const Problem& problem, const Threads& threads);
std::unique_ptr<Kernel> PlanChannelwise(const Problem& problem, const Threads& threads);
std::unique_ptr<Kernel> PlanWinograd(const Problem& problem, const Threads& threads);
std::unique_ptr<Kernel> PlanMatmul(const Problem& problem, const Threads& threads);

inline const void* Advance(const void* data, int64_t elements, DType dtype) {
  return static_cast<const std::byte*>(data) + elements * SizeOf(dtype);
}

}  // namespace jax_mkl::conv
