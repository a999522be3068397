// How a problem is cut into tasks, and how a task finds its inputs. Windows are never copied: a
// table points into the input, or at a row of zeros where a window meets the padding.
#pragma once

#include <vector>

#include "kernels/packed/loops.h"

namespace jax_mkl::packed {

// A chunk of a panel's weights stays in the first-level cache while a task's pixels pass it.
inline constexpr int64_t kChunkSteps = 160;
inline constexpr int64_t kChunkRuns = 16;

// Steps of a window that lie together in the input: channels of one tap, or several whole taps.
struct Run {
  std::array<int64_t, 3> position;  // In the window, after dilation.
  int64_t taps;
  int64_t channel_offset;
};

struct Chunk {
  Range runs, steps;
};

struct Plan {
  Plan(const Problem& problem, const Threads& threads);

  int64_t tasks() const { return problem.instances * pixel_parts * panels; }

  Problem problem;
  Arithmetic arithmetic;
  int threads = 1;
  int64_t pixel_parts = 0, panels = 0;
  // Whether neighbouring tasks share their weights, or else their pixels.
  bool keeps_weights = false;
  // Whether each run is a chunk of its own, so that pixels for which it is padding can skip it.
  bool skips_padding = false;
  std::vector<Run> runs;
  std::vector<int64_t> run_steps;
  std::vector<Chunk> chunks;
};

// The scratch memory of one worker.
struct Workspace {
  // A vector of slack, since a block narrower than a vector is read as a whole one.
  alignas(64) std::byte sums[(kMostRows * kPanelBlocks + 1) * kLineBytes];
  std::byte zeros[kChunkSteps * kStepBytes];
  // Copies of the runs that lie partly in the padding.
  std::byte patches[kMostRows * kChunkSteps * kStepBytes];
  const std::byte* sources[kChunkRuns * kMostRows];
  int all_slots[kMostRows], kept_slots[kMostRows];
  int64_t pixel_offsets[kMostRows];
};

// `task` counts within the instance that `operands` belong to.
void RunTask(const Plan& plan, const Operands& operands, int64_t task, Workspace& workspace);

}  // namespace jax_mkl::packed
