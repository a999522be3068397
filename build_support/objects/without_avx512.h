// Comes first in every file of a build that leaves out the AVX-512 objects, so that nothing refers
// to them.
#pragma once

#include "runtime/isa.h"

#undef JAX_MKL_DISPATCH
#define JAX_MKL_DISPATCH(Loops, member)                               \
  (::jax_mkl::CurrentIsa() == Isa::kAvx2 ? &Loops<Isa::kAvx2>::member \
                                         : &Loops<Isa::kBaseline>::member)
