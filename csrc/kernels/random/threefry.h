// Threefry-2x32 with 20 rounds (Salmon et al., 2011), as JAX's default generator uses it: the bits
// of an element are its two-word index, enciphered, with both words combined by exclusive or.
#pragma once

#include <cstdint>

#include "runtime/isa.h"
#include "runtime/range.h"

namespace jax_mkl::random {

template <Isa>
struct ThreefryLoops {
  // `key` has two words. The elements must not pass a multiple of 2^32.
  static void Run(const uint32_t* key, Range elements, uint32_t* bits);
};

}  // namespace jax_mkl::random
