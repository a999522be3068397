#include "kernels/norm/tiling.h"

#include <algorithm>
#include <numeric>

#include "runtime/range.h"
#include "runtime/threads.h"

namespace jax_mkl::norm {
namespace {

constexpr int64_t kSmallestTile = 16 << 10;
constexpr int64_t kLargestTile = 128 << 10;
// A narrower band would wait for its own sums to be stored.
constexpr int64_t kFewestColumns = 128;
// Enough lines to pay for setting up the columns.
constexpr int64_t kFewestLines = 32;
constexpr int64_t kPrefetchDistance = 1024;
// A run must fill some vectors to pay for adding up their lanes.
constexpr int64_t kShortRun = 64;
constexpr int64_t kLongestRun = 16 << 10;

// How many rows of `width` elements make a line of whole vectors, if one fits.
int64_t FoldFor(int64_t width) {
  if (width >= 2 * kFewestColumns) return 1;
  const int64_t period = kMostLanes / std::gcd(width, kMostLanes);
  const int64_t enough = CeilDiv(kFewestColumns, width);
  return RoundUp(enough, period) * width <= kMostColumns ? RoundUp(enough, period) : enough;
}

}  // namespace

Tiling::Cut Tiling::Evenly(int64_t size, int64_t most, int64_t multiple) {
  const int64_t step = PieceSize(size, most, multiple);
  return {step, CeilDiv(size, step)};
}

Tiling::Tiling(const ChannelShape& shape, int threads, bool may_fold) : shape_(shape) {
  const auto [problems, rows, channels, inner] = shape;
  const int64_t elements =
      std::clamp(problems * rows * channels * inner / (threads * kTasksPerThread), kSmallestTile,
                 kLargestTile);
  // Spreading coefficients along a run costs as much as sweeping several rows.
  if (inner == 1 || (inner < kShortRun && rows >= inner)) {
    inner_ = {inner, 1};
    channels_ = Evenly(channels, kMostColumns / inner, inner == 1 ? kMostLanes : 1);
    fold_ = may_fold && channels_.count == 1 ? FoldFor(channels * inner) : 1;
    const int64_t width = fold_ * std::min(channels, channels_.step) * inner;
    rows_ = Evenly(rows, std::clamp(elements / width, kFewestLines, kMostLines) * fold_, fold_);
  } else {
    inner_ = Evenly(inner, kLongestRun, kMostLanes);
    const int64_t run = std::min(inner, inner_.step);
    channels_ = Evenly(channels, std::min(elements / run, kMostColumns));
    rows_ = Evenly(rows, elements / (run * channels_.step));
  }
}

// Tasks are in the order of their first elements in memory.
int64_t Tiling::ChunkOf(int64_t task) const {
  const int64_t row_chunk = task / (inner_.count * channels_.count) % rows_.count;
  return row_chunk * inner_.count + task % inner_.count;
}

Tile Tiling::TileOf(int64_t task) const {
  const auto next = [&task](Cut cut) {
    const int64_t first = task % cut.count * cut.step;
    task /= cut.count;
    return first;
  };
  const int64_t position = next(inner_), channel = next(channels_), row = next(rows_);
  const int64_t row_size = shape_.channels * shape_.inner;
  Tile tile{};
  tile.origin = task * shape_.rows * row_size + channel * shape_.inner;
  tile.offset = tile.origin + row * row_size + position;
  tile.coefficient = task * shape_.channels + channel;
  tile.row = task * shape_.rows + row;
  tile.rows = std::min(rows_.step, shape_.rows - row);
  tile.channels = std::min(channels_.step, shape_.channels - channel);
  tile.inner = std::min(inner_.step, shape_.inner - position);
  tile.fold = std::min(fold_, tile.rows);
  // Whole groups of lines, so as to stay in the tile's columns.
  tile.ahead = RoundUp(kPrefetchDistance, std::max<int64_t>(kLinesTogether * fold_ * row_size, 1));
  return tile;
}

}  // namespace jax_mkl::norm
