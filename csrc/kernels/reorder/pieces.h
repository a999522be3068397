// A box of one array, copied into another that may order or block its axes differently, as a few
// copies with constant strides.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/call.h"

namespace jax_mkl::reorder {

// Distances are in elements.
struct Step {
  int64_t count, from, to;
};

struct Piece {
  int64_t from = 0, to = 0;
  // At least one, outermost in the result first.
  std::vector<Step> steps;

  int64_t size() const;
};

struct Pieces {
  // Written first. They may cover more than the copies leave out.
  std::vector<Piece> zeros;
  std::vector<Piece> copies;
};

// Checks the call. No piece is empty or reaches outside its arrays.
Pieces CutIntoPieces(const Call& call);

// Any piece, bit for bit, for elements of 1, 2, 4 or 8 bytes. A null `source` gives zeros.
void CopyPiece(const Piece& piece, int64_t element_bytes, const void* source, void* target,
               const Threads& threads);

}  // namespace jax_mkl::reorder
