// How attention is cut into blocks of queries, tiles of keys and tasks.
#pragma once

#include "kernels/attention/problem.h"

namespace jax_mkl::attention {

struct Plan {
  // `parts_are_free` says that sharing a head among threads needs no partial sums.
  Plan(const Problem& problem, const Machine& machine, Threads available, bool parts_are_free);

  // An item is a part of a head: each `parts`-th of its blocks, which evens out a causal mask.
  int64_t items() const { return heads * parts; }

  Threads threads;
  Pieces blocks;  // Of positions. A block has a row for each of them in each head of the group.
  Pieces tiles;   // Of keys.
  int64_t rows;   // The most in a block.
  int64_t heads, parts, tasks;
};

}  // namespace jax_mkl::attention
