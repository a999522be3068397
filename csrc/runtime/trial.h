// Memory and data for comparing an untested implementation of oneDNN's with a kernel of our own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <random>

#include "runtime/array.h"
#include "runtime/guard.h"

namespace jax_mkl {

// A trial takes no array with more elements than this. What cannot be made as small does not run.
inline constexpr int64_t kLargestTrial = 1 << 25;

// `size` if it is at most `most`, else a smaller one with the same remainder by `period`.
constexpr int64_t Shortened(int64_t size, int64_t most, int64_t period) {
  return size <= most ? size : size - (size - most) / period * period;
}

// Owns its buffers, which have canaries and then slack around them.
class Trial {
 public:
  std::byte* Poisoned(int64_t bytes);
  std::byte* RandomBytes(int64_t bytes);
  // Small integers other than 0. Their sums are exact in any order, and an infinity stays one.
  std::byte* Numbers(DType dtype, int64_t count);

  // Whether nothing was written around any buffer.
  bool intact() const;

 private:
  std::deque<Fenced> buffers_;
  std::mt19937 random_;
};

void SetToInfinity(DType dtype, std::byte* data, int64_t index);

// Finite values must agree within `tolerance`, as a part of the larger of 1 and the expected one.
// Where that is not finite, the other must not be either.
bool Agree(DType dtype, const std::byte* found, const std::byte* expected, int64_t count,
           float tolerance = 0);

}  // namespace jax_mkl
