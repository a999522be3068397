// Which of a resize's two products comes first, and the tiles that its tasks take through both.
#pragma once

#include <optional>
#include <vector>

#include "kernels/resize/matrix.h"
#include "runtime/machine.h"

namespace jax_mkl::resize {

// Images of (rows, columns, channels).
struct Problem {
  int64_t images = 0, channels = 1;
  Matrix rows;
  std::optional<Matrix> columns;  // Without it, `channels` is the length of a row.

  // Whether a pixel is too short to fill a vector.
  bool IsNarrow(const Machine& machine) const { return columns && channels < machine.lanes(); }
};

enum class Order { kRowsAlone, kRowsFirst, kColumnsFirst, kColumnsOfSelectedRows };

// It depends neither on the machine nor on the batch, so that they do not change the rounding.
Order CheapestOrder(const Problem& problem);

// A task is one block of rows and one of columns, in one image or in several that it covers in
// height.
struct Tiles {
  std::vector<Block> rows, columns;  // With no matrix for the columns, those count elements.
  Pieces images;

  int64_t count() const { return images.count * std::ssize(rows) * std::ssize(columns); }
};

Tiles PlanTiles(const Problem& problem, Order order, const Machine& machine, int threads);

// The most inputs or outputs that one of the blocks has.
int64_t Longest(const std::vector<Block>& blocks, Range Block::* side);

}  // namespace jax_mkl::resize
