// A norm's passes inside another kernel, on what that kernel has in its cache. They take float32
// arrays with the channels last. Pixels count over all problems.
#pragma once

#include <vector>

#include "gemm/lookahead.h"
#include "kernels/norm/pass.h"
#include "runtime/range.h"

namespace jax_mkl::norm {

// A pass whose result is never stored: the kernel that reads it makes each part when it needs it.
class Prologue {
 public:
  explicit Prologue(const Pass& pass) : pass_(pass) {}

  // About how many cycles a pass takes for each vector that is in cache.
  static int Cycles(const Pass& pass);

  // Writes rows that are `stride` floats apart.
  void Run(Range pixels, Range channels, float* to, int64_t stride) const;
  // Looks ahead to what that reads.
  void Fetch(Range pixels, Range channels, gemm::Lookahead& lookahead) const;

 private:
  const Pass& pass_;
};

// A pass that sums over a kernel's result, as that is written.
class Tally {
 public:
  // One piece of the kernel's schedule. The parts are added up in their order, so that the sums
  // never depend on timing.
  class Part {
   public:
    // Its pixels are added in order, from `first` on.
    void Begin(const Pass& pass, int64_t first, Range channels);
    // Looks ahead to what is read beside the result.
    void Fetch(Range pixels, gemm::Lookahead& lookahead) const;
    // The result is written up to this pixel. Few pixels are left until there are more.
    void Reach(int64_t pixel);
    void End();

   private:
    friend class Tally;

    // Of some pixels of one problem.
    struct Sums {
      Range pixels;
      std::vector<double> first, second;
      std::vector<float> origins;
    };

    const Pass* pass_ = nullptr;
    Range channels_, waiting_;
    std::vector<Sums> sums_;
  };

  Tally(const Pass& pass, int64_t parts) : pass_(pass), parts_(parts) {}

  Part& Begin(int64_t part, int64_t first, Range channels) {
    parts_[part].Begin(pass_, first, channels);
    return parts_[part];
  }
  // Writes the pass's results, once all parts have ended.
  void Finish() const;

 private:
  const Pass& pass_;
  std::vector<Part> parts_;
};

}  // namespace jax_mkl::norm
