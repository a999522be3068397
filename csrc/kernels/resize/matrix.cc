#include "kernels/resize/matrix.h"

#include <algorithm>

#include "runtime/errors.h"

namespace jax_mkl::resize {

Matrix::Matrix(int64_t inputs, int64_t outputs, Dims& counts, Dims& indices,
               std::span<const double>& weights)
    : inputs_(inputs) {
  Require(inputs <= INT32_MAX, "an axis of ", inputs, " pixels is too long");
  Require(outputs <= std::ssize(counts), "attribute counts must have an entry for each output");
  starts_.resize(outputs + 1);
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t count = counts[output];
    Require(0 <= count && count <= std::ssize(indices) - starts_[output],
            "attribute counts must add up to the number of indices, got an entry of ", count);
    starts_[output + 1] = starts_[output] + count;
    selects_ &= count == 1;
  }
  taps_.resize(starts_.back());
  for (int64_t output = 0; output < outputs; ++output) {
    int64_t previous = -1;
    for (int64_t tap = starts_[output]; tap < starts_[output + 1]; ++tap) {
      Require(previous < indices[tap] && indices[tap] < inputs,
              "each output's indices must ascend from 0 and lie below ", inputs, ", got ",
              indices[tap]);
      previous = indices[tap];
      taps_[tap] = {static_cast<int32_t>(previous), static_cast<float>(weights[tap])};
      selects_ &= taps_[tap].weight == 1;
    }
    if (previous >= 0) reach_ = std::max(reach_, previous + 1 - indices[starts_[output]]);
  }
  counts = counts.subspan(outputs);
  indices = indices.subspan(taps_.size());
  weights = weights.subspan(taps_.size());
}

std::vector<Block> Matrix::Cut(int64_t most_outputs, int64_t most_inputs) const {
  most_inputs = std::max(most_inputs, 4 * reach_);
  std::vector<Block> blocks(1);
  for (int64_t output = 0; output < outputs(); ++output) {
    Range own, both = blocks.back().inputs;
    if (starts_[output] < starts_[output + 1]) {
      own = {taps_[starts_[output]].input, taps_[starts_[output + 1] - 1].input + 1};
      both =
          both.size() ? Range{std::min(both.begin, own.begin), std::max(both.end, own.end)} : own;
    }
    if (blocks.back().outputs.size() >= std::max<int64_t>(most_outputs, 1) ||
        both.size() > most_inputs) {
      blocks.push_back({{output, output + 1}, own});
    } else {
      blocks.back() = {{blocks.back().outputs.begin, output + 1}, both};
    }
  }
  return blocks;
}

}  // namespace jax_mkl::resize
