// How a pass over channels is cut into tasks.
#pragma once

#include <cstdint>

#include "kernels/norm/channels.h"

namespace jax_mkl::norm {

class Tiling {
 public:
  // `shape` must not be empty.
  Tiling(const ChannelShape& shape, int threads, bool may_fold = true);

  int64_t tasks() const { return shape_.problems * chunks() * channels_.count; }
  // Into how many tiles the elements of one channel of one problem fall, and which a task has.
  int64_t chunks() const { return rows_.count * inner_.count; }
  int64_t ChunkOf(int64_t task) const;
  // Without its scratch memory.
  Tile TileOf(int64_t task) const;

 private:
  struct Cut {
    int64_t step = 1, count = 1;
  };
  // Nearly equal pieces, of at most `most` rounded up to a `multiple`.
  static Cut Evenly(int64_t size, int64_t most, int64_t multiple = 1);

  ChannelShape shape_;
  Cut rows_, channels_, inner_;
  int64_t fold_ = 0;
};

}  // namespace jax_mkl::norm
