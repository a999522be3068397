// The check on first use of a reorder that no sweep has tested.
#pragma once

#include "kernels/reorder/pieces.h"
#include "runtime/onednn.h"

namespace jax_mkl::reorder {

// With shorter steps and gaps, in the same order and with the same remainders.
Piece SmallPieceLike(const Piece& piece);

// Whether `primitive` moves any bits as our own copy does, and writes nothing else.
bool PassesTrial(const Primitive& primitive, const Piece& piece, const Threads& threads);

}  // namespace jax_mkl::reorder
