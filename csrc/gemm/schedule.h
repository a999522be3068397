// Even shares of work for any number of threads.
//
// The work is some blocks, each to be taken along the same length. They are laid end to end and cut
// into equal tasks, so a task may finish one block and begin the next.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/range.h"

namespace jax_mkl::gemm {

class Schedule {
 public:
  struct Piece {
    int64_t block;
    Range range;
    double work;
  };

  Schedule() = default;
  // A block's weight is its work for each unit of the length. Threads get several tasks each, which
  // lets a fast one help a slow one, as long as a task keeps `least_work`.
  Schedule(std::span<const int64_t> weights, int64_t length, int threads, double least_work);

  int64_t tasks() const { return std::ssize(starts_) - 1; }
  std::span<const Piece> operator[](int64_t task) const {
    return {pieces_.data() + starts_[task], pieces_.data() + starts_[task + 1]};
  }
  // Those of all tasks, in order.
  std::span<const Piece> pieces() const { return pieces_; }

 private:
  std::vector<Piece> pieces_;
  std::vector<size_t> starts_{0};
};

}  // namespace jax_mkl::gemm
