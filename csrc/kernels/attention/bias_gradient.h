// The gradient of a bias that many heads may share, summed in an order that no race can change.
//
// The part of the bias that one head reads is a slab. Heads take their turns slab by slab, so a
// task shares at most its first slab with earlier tasks. It sums that one in a copy, to be added
// later.
#pragma once

#include <optional>
#include <vector>

#include "kernels/attention/plan.h"
#include "runtime/memory.h"

namespace jax_mkl::attention {

class BiasGradient {
 public:
  // Without a `gradient`, it only deals out the plan's items in their own order.
  BiasGradient(const Problem& problem, const Plan& plan, const std::optional<Array>& gradient);

  int64_t tasks() const { return tasks_; }
  Range Items(int64_t task) const { return Range::Part(plan_.items(), tasks_, task); }
  Head HeadInTurn(int64_t turn) const;

  // The slab that an item adds to, cleared if it is the first to, or null if there is no gradient.
  float* Begin(int64_t task, int64_t item) const;
  // For when all tasks are done.
  void Finish() const;

 private:
  struct Axis {
    int64_t size, heads_apart;
    bool shared;
  };

  const Problem& problem_;
  const Plan& plan_;
  float* gradient_ = nullptr;
  std::vector<Axis> axes_;  // The batch's and the heads', from the fastest in turn to the slowest.
  int64_t slab_size_ = 0, items_per_slab_ = 1, tasks_;
  std::optional<Scratch> copies_;
};

}  // namespace jax_mkl::attention
