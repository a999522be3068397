// Stretches of indices, and ways to cut work into them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/array.h"

namespace jax_mkl {

struct Range {
  int64_t begin = 0, end = 0;

  // Piece `index` of [0, size), where all but the last have the given length.
  static Range Piece(int64_t size, int64_t length, int64_t index) {
    return {index * length, std::min((index + 1) * length, size)};
  }

  // Part `index` of `count` nearly equal parts of [0, size).
  static Range Part(int64_t size, int64_t count, int64_t index) {
    const auto start = [&](int64_t i) { return size / count * i + std::min(i, size % count); };
    return {start(index), start(index + 1)};
  }

  int64_t size() const { return end - begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
};

// The length, at most `most`, that cuts `size` into the fewest and most nearly equal pieces.
inline int64_t EvenPart(int64_t size, int64_t most) {
  return CeilDiv(size, CeilDiv(size, std::max<int64_t>(most, 1)));
}

// The same, rounded up to a multiple.
inline int64_t PieceSize(int64_t size, int64_t most, int64_t multiple) {
  return RoundUp(EvenPart(size, most), multiple);
}

// A range in the fewest and most nearly equal pieces. Their length is a multiple of `multiple`, and
// at most `most` if that is no less. An empty range is one piece.
struct Pieces {
  Pieces() = default;
  Pieces(Range all, int64_t most, int64_t multiple = 1)
      : all(all),
        length(PieceSize(std::max<int64_t>(all.size(), 1),
                         std::max<int64_t>(most / multiple, 1) * multiple, multiple)),
        count(std::max<int64_t>(CeilDiv(all.size(), length), 1)) {}

  Range operator[](int64_t index) const {
    return {all.begin + index * length, std::min(all.begin + (index + 1) * length, all.end)};
  }

  struct Iterator {
    const Pieces* pieces;
    int64_t index;

    Range operator*() const { return (*pieces)[index]; }
    void operator++() { ++index; }
    bool operator==(const Iterator&) const = default;
  };
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, count}; }

  Range all;
  int64_t length = 1, count = 1;
};

// How many of start, start + step, ... lie below `limit`, of at most `count`.
inline int64_t CountBelow(int64_t limit, int64_t start, int64_t step, int64_t count) {
  if (start >= limit) return 0;
  return start + (count - 1) * step < limit ? count : CeilDiv(limit - start, step);
}

}  // namespace jax_mkl
