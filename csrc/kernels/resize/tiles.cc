#include "kernels/resize/tiles.h"

#include <algorithm>
#include <numeric>

#include "runtime/threads.h"

namespace jax_mkl::resize {
namespace {

// Tiles are low and wide, since memory is fastest in long runs.
constexpr int64_t kUsualHeight = 8;
// Bounds a tile's outputs by its inputs, so that a small image which grows much is shared too.
constexpr int64_t kMostGrowth = 8;
constexpr int64_t kLeastArea = 4 << 10;
constexpr int64_t kLongPixel = 64;

// Tiles of about `area` elements between the two products.
Tiles Cut(const Problem& problem, Order order, const Machine& machine, int64_t area) {
  const Matrix& rows = problem.rows;
  const int64_t channels = problem.channels, line = std::max<int64_t>(area / kUsualHeight, 1);
  constexpr int64_t kAligned = kCacheLineBytes / sizeof(float);
  Tiles tiles;
  int64_t width;
  if (problem.columns) {
    const Matrix& columns = *problem.columns;
    // Blocks begin at cache lines where they can.
    const int64_t unit = kAligned / std::gcd(channels, kAligned);
    const int64_t pixels = std::max<int64_t>(line / channels, 1);
    tiles.columns = columns.Cut(Pieces({0, columns.outputs()}, pixels, unit).length, pixels);
    width = channels *
            Longest(tiles.columns, order == Order::kRowsFirst ? &Block::inputs : &Block::outputs);
  } else {
    const Pieces pieces({0, channels}, line, kAligned);
    for (const Range piece : pieces) tiles.columns.push_back({piece, piece});
    width = pieces.length;
  }
  const int64_t unit = problem.IsNarrow(machine) ? machine.lanes() : 1;
  const int64_t height = std::max<int64_t>(area / std::max<int64_t>(width, 1) / unit, 1) * unit;
  const bool holds_inputs = order == Order::kColumnsFirst;
  tiles.rows = holds_inputs ? rows.Cut(kMostGrowth * height, height) : rows.Cut(height, INT64_MAX);
  const int64_t image_height = std::max<int64_t>(holds_inputs ? rows.inputs() : rows.outputs(), 1);
  tiles.images = Pieces({0, problem.images}, tiles.rows.size() == 1 ? height / image_height : 1);
  return tiles;
}

}  // namespace

Order CheapestOrder(const Problem& problem) {
  if (!problem.columns) return Order::kRowsAlone;
  const Matrix &rows = problem.rows, &columns = *problem.columns;
  // A row that is repeated is as quickly made again as copied, if it consists of long copies.
  const bool copies_runs = columns.selects() && problem.channels >= kLongPixel;
  if (rows.selects() && (rows.outputs() <= rows.inputs() || copies_runs)) {
    return Order::kColumnsOfSelectedRows;
  }
  // A pixel is a shorter run than a row, so its taps cost more.
  const double per_row = 2.0 * (columns.tap_count() + columns.outputs());
  const double per_column = rows.tap_count() + rows.outputs();
  return per_column * columns.inputs() + per_row * rows.outputs() <=
                 per_row * rows.inputs() + per_column * columns.outputs()
             ? Order::kRowsFirst
             : Order::kColumnsFirst;
}

Tiles PlanTiles(const Problem& problem, Order order, const Machine& machine, int threads) {
  const int64_t wanted = threads > 1 ? kTasksPerThread / 2 * threads : 1;
  for (int64_t area = machine.l2_bytes / 4 / sizeof(float);; area /= 2) {
    Tiles tiles = Cut(problem, order, machine, area);
    if (tiles.count() >= wanted || area / 2 < kLeastArea) return tiles;
  }
}

int64_t Longest(const std::vector<Block>& blocks, Range Block::* side) {
  int64_t longest = 0;
  for (const Block& block : blocks) longest = std::max(longest, (block.*side).size());
  return longest;
}

}  // namespace jax_mkl::resize
