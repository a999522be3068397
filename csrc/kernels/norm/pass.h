// One of the passes of channels.h, checked, with its arrays.
#pragma once

#include "kernels/norm/channels.h"

namespace jax_mkl::norm {

struct Pass {
  // Exported programs store these numbers.
  enum class Kind { kNone, kMoments, kAffine, kGradSums, kInputGrad };

  // `call` has the form that the pass's own target takes.
  static Pass Parse(Kind kind, const Call& call);

  // Over the whole of its arrays.
  void Run(const Threads& threads) const;
  // Over one tile. The moments write the origins of its channels to `origins`, if that is given.
  void Sweep(const Tile& tile, float* origins = nullptr) const;
  // Writes the results at an index in [problems, channels], given the two sums of its loop. The
  // moments' sums are about the origin that the first result holds until then.
  void Finish(int64_t index, double first, double second) const;

  explicit operator bool() const { return kind != Kind::kNone; }
  bool sums() const { return kind == Kind::kMoments || kind == Kind::kGradSums; }

  Kind kind = Kind::kNone;
  ChannelArrays arrays{};
  float* totals[2] = {};  // The results of a pass that sums.
};

}  // namespace jax_mkl::norm
