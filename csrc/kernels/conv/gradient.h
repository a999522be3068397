// What every kernel for the filter's gradient shares: its blocks are summed in pieces, and the
// pieces of a block are added up in a fixed order, so that the result never depends on timing.
#pragma once

#include "kernels/conv/blocks.h"

namespace jax_mkl::conv {

class GradientKernel : public Kernel {
 public:
  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override;

 protected:
  explicit GradientKernel(const Problem& problem) : p_(problem) {}

  // The size for blocks, which is smaller where that keeps threads from sharing them.
  int64_t BlockSize(int64_t most, int threads) const;
  // Each block is summed over `length` units. A task has at most two partial blocks, so the most
  // tasks for a thread bound their memory.
  void Share(const Blocks& blocks, int64_t length, int lanes, int threads, int most_tasks = 4);
  // Overwrites `sums`, which has the block's rows and then one for the bias.
  virtual void Sum(const Buffers& buffers, const Block& block, Range units, float* sums,
                   std::byte* scratch, int worker) const = 0;

  Problem p_;
  Blocks blocks_;
  int64_t stride_;

 private:
  struct Split {
    int64_t block;
    Range slots;
  };

  void Write(const Buffers& buffers, const Block& block, const float* sums) const;

  int64_t size_;
  std::vector<int64_t> slots_;  // For each piece, or -1 if it is a whole block.
  std::vector<Split> splits_;
  Region whole_, partial_;
};

}  // namespace jax_mkl::conv
