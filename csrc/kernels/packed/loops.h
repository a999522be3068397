// The vector loops of a convolution with packed weights. A task sums some pixels of one panel of
// output channels, chunk by chunk of the weights, and then finishes them.
#pragma once

#include "kernels/packed/problem.h"
#include "runtime/isa.h"

namespace jax_mkl::packed {

inline constexpr int64_t kPanelBlocks = 4;
inline constexpr int64_t kPanelOutputs = kPanelBlocks * kBlockOutputs;
// A task's pixels, and one more that measures what the zero point adds to each sum.
inline constexpr int64_t kMostRows = 128;

// Memory that is needed next. It is fetched while a product keeps the arithmetic units busy.
struct Upcoming {
  const std::byte* start;
  int64_t bytes;
};

// sums[slots[row]] (+)= the product of each row with consecutive lines of the weights. A row is in
// pieces: the one of `run` starts at sources[run * kMostRows + row].
struct ChunkProduct {
  const std::byte* const* sources;
  const int* slots;
  int64_t rows;
  std::span<const int64_t> run_steps;
  int64_t steps;
  const std::byte* weights;
  int64_t blocks, block_bytes;
  std::byte* sums;  // kPanelOutputs float32 or int32 for each slot.
  bool accumulate;
  std::span<const Upcoming> upcoming;
};

struct PanelSums {
  const std::byte* sums;
  const std::byte* excess;  // What the zero point added to each sum, or null.
  std::span<const int64_t> pixel_offsets;
  Range channels;
};

enum class Arithmetic { kFloat, kBytes, kBytesWithVnni };

template <Isa>
struct Loops {
  static void Multiply(Arithmetic arithmetic, const ChunkProduct& product);
  static void Finish(const Problem& problem, const Operands& operands, const PanelSums& panel);
  // Makes some groups of the input unsigned, and fills their last steps with the zero point.
  static void Stage(const Problem& problem, const Operands& operands, Range groups, std::byte* to);
};

}  // namespace jax_mkl::packed
