// A recurrent layer's sizes, which both directions share.
//
// A sequence is (*instances, *outer, time, *inner, features), and a state lacks the time axis. Each
// instance has weights of its own. An example is one entry of the axes of a state but its last.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/call.h"

namespace jax_mkl::recurrent {

enum class Cell { kLstm, kGru };

struct Problem {
  // Checks the attributes, the mask and the weights against each other.
  Problem(const Call& call, const Array& mask, const Array& w, bool packed);

  // Each gives the data of an array, once it has checked its dtype and its shape.
  void* Sequence(std::string_view name, const Array& array, DType type, int64_t features) const;
  void* State(std::string_view name, const Array& array) const;
  void* Bias(const Array& array) const;

  int64_t width() const { return gates * hidden; }
  // Where an example's step lies, among all rows of a sequence. Steps count in the order of
  // running.
  int64_t Position(int64_t example, int64_t step) const {
    const int64_t time = reverse ? steps - 1 - step : step;
    return (example / inner * steps + time) * inner + example % inner;
  }

  const Array &mask, &w;
  Cell cell;
  DType dtype;
  bool reverse;
  bool holds;  // Whether a masked step gives the state that it keeps, and not zeros.
  bool cell_states;
  bool packed;  // Whether w has its shape, but the order of pack_weights.
  int64_t gates, states;
  int64_t time_axis, instances, batch, inner, steps, hidden;  // `batch` is that of one instance.
};

}  // namespace jax_mkl::recurrent
