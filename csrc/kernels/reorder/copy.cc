// Our own copy. It also takes what oneDNN has no fast kernel for, or would not keep bit for bit.
#include <algorithm>
#include <cstring>

#include "kernels/reorder/pieces.h"
#include "runtime/machine.h"

namespace jax_mkl::reorder {
namespace {

// A tile and its copy fit the first-level cache together.
int64_t TileBytes() { return ThisMachine().l1_bytes / 3 / kCacheLineBytes * kCacheLineBytes; }
// A tile of a transposition reads from this many lines, which stay in the first-level cache.
constexpr int64_t kScatteredColumns = 32;

template <int kBytes>
void CopyTile(const std::byte* source, std::byte* target, Step rows, Step columns) {
  for (int64_t row = 0; row < rows.count; ++row) {
    std::byte* to = target + row * rows.to * kBytes;
    if (!source) {
      for (int64_t column = 0; columns.to != 1 && column < columns.count; ++column) {
        std::memset(to + column * columns.to * kBytes, 0, kBytes);
      }
      if (columns.to == 1) std::memset(to, 0, columns.count * kBytes);
      continue;
    }
    const std::byte* from = source + row * rows.from * kBytes;
    if (columns.from == 1 && columns.to == 1) {
      std::memcpy(to, from, columns.count * kBytes);
      continue;
    }
    for (int64_t column = 0; column < columns.count; ++column) {
      std::memcpy(to + column * columns.to * kBytes, from + column * columns.from * kBytes, kBytes);
    }
  }
}

}  // namespace

void CopyPiece(const Piece& piece, int64_t element_bytes, const void* source, void* target,
               const Threads& threads) {
  // A tile's columns are the target's innermost axis, and its rows the source's next one.
  std::vector<Step> outer = piece.steps;
  const Step columns = outer.back();
  outer.pop_back();
  Step rows{1, 0, 0};
  if (!outer.empty()) {
    const auto innermost = std::ranges::min_element(outer, {}, &Step::from);
    rows = *innermost;
    outer.erase(innermost);
  }
  const int64_t tile = TileBytes() / element_bytes;
  const bool transposes = rows.count > 1 && rows.from < columns.from;
  const int64_t width =
      std::min(columns.count, transposes ? std::max(kScatteredColumns, tile / rows.count) : tile);
  const int64_t height = std::min(rows.count, tile / width);
  const int64_t across = CeilDiv(columns.count, width), down = CeilDiv(rows.count, height);
  const int64_t tiles = piece.size() / (rows.count * columns.count) * across * down;
  const int64_t per_task = tile / (width * height);
  const auto copy = element_bytes == 1   ? CopyTile<1>
                    : element_bytes == 2 ? CopyTile<2>
                    : element_bytes == 4 ? CopyTile<4>
                                         : CopyTile<8>;

  threads.For(CeilDiv(tiles, per_task), [&](int64_t task, int) {
    for (int64_t index = task * per_task; index < std::min(tiles, (task + 1) * per_task); ++index) {
      const int64_t column = index % across * width, row = index / across % down * height;
      int64_t from = piece.from + column * columns.from + row * rows.from;
      int64_t to = piece.to + column * columns.to + row * rows.to;
      int64_t rest = index / (across * down);
      for (auto step = outer.rbegin(); step != outer.rend(); rest /= step->count, ++step) {
        from += rest % step->count * step->from;
        to += rest % step->count * step->to;
      }
      copy(source ? static_cast<const std::byte*>(source) + from * element_bytes : nullptr,
           static_cast<std::byte*>(target) + to * element_bytes,
           {std::min(height, rows.count - row), rows.from, rows.to},
           {std::min(width, columns.count - column), columns.from, columns.to});
    }
  });
}

}  // namespace jax_mkl::reorder
