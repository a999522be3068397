// The interpolation matrix of one axis, which holds only its nonzero entries.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/range.h"

namespace jax_mkl::resize {

// One term of an output.
struct Tap {
  int32_t input;
  float weight;
};

// Neighbouring outputs, and a stretch of the inputs that holds all of their taps.
struct Block {
  Range outputs, inputs;
};

class Matrix {
 public:
  // That of an axis of one pixel.
  Matrix() : inputs_(1), starts_{0, 1}, taps_{{0, 1.0f}} {}
  // Takes its part off the front of each list: a count of taps for each output, then an input and a
  // weight for each tap. Throws std::invalid_argument where they do not fit the sizes.
  Matrix(int64_t inputs, int64_t outputs, Dims& counts, Dims& indices,
         std::span<const double>& weights);

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return std::ssize(starts_) - 1; }
  int64_t tap_count() const { return std::ssize(taps_); }
  // Output i has taps()[starts()[i]] and those after it, up to starts()[i + 1].
  const int64_t* starts() const { return starts_.data(); }
  const Tap* taps() const { return taps_.data(); }
  // Whether each output is a copy of one input.
  bool selects() const { return selects_; }

  // Blocks within these limits, but that the inputs may number a few times those of one output.
  // Neighbouring blocks would otherwise share most of theirs.
  std::vector<Block> Cut(int64_t most_outputs, int64_t most_inputs) const;

 private:
  int64_t inputs_;
  std::vector<int64_t> starts_;
  std::vector<Tap> taps_;
  int64_t reach_ = 1;  // The longest stretch of inputs that one output spans.
  bool selects_ = true;
};

}  // namespace jax_mkl::resize
