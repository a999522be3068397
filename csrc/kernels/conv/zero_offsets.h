// What makes up for bytes that stand for zero without being 0: minus that byte, times the sum of
// the weights that a product multiplies. Taps in the padding are not among those.
#pragma once

#include <optional>

#include "kernels/conv/blocks.h"

namespace jax_mkl::conv {

// One worker's, for one instance.
class ZeroOffsets {
 public:
  // The addend of a product with one group of `block`, if it needs one. Valid until the next call.
  const void* For(const gemm::Product& product, const Problem& problem, const Buffers& buffers,
                  const Block& block, const Panels& panels, int64_t group);

 private:
  void SumWeights(const gemm::Product& like, const Block& block, const Panels& panels);

  std::optional<std::array<int64_t, 4>> summed_;  // Where the block starts that `sums_` is of.
  std::vector<uint32_t> sums_, offsets_;
};

}  // namespace jax_mkl::conv
