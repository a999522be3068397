// Depthwise convolutions and other thin groups: a vector holds the channels of whole groups.
#pragma once

#include "kernels/conv/panels.h"

namespace jax_mkl::conv {

// How many pixels of a row are computed together, as a run.
constexpr int RunLength(Isa isa) { return isa == Isa::kAvx512 ? 8 : 4; }

// One tap of the window: what it reads for each pixel of a run. Padding points at zeros.
struct RunTap {
  const void* pixels[RunLength(Isa::kAvx512)];
  int64_t index;
};

// One row of the window that lies inside the source.
struct WindowRow {
  int64_t first_pixel, first_tap;
};

struct ChannelwisePlan {
  Problem problem;
  Panels panels;
  // The channels of one group on the side that taps read, and on the other.
  int64_t reads, writes;
  // Rows are cut into segments, which are what tasks share out.
  int64_t segment_length, segments_per_row;

  bool depthwise() const { return reads == 1 && writes == 1; }
};

struct ChannelwiseScratch {
  float* panels;  // The packed filter, or a task's own part of the gradient.
  const void* zeros;
  RunTap* taps;
  WindowRow* rows;
};

template <Isa>
struct ChannelwiseLoops {
  static void Run(const ChannelwisePlan& plan, const Buffers& buffers,
                  const ChannelwiseScratch& scratch, Range segments);
};

}  // namespace jax_mkl::conv
