// Run-time choice between the builds of a *.simd.cc file.
//
// A header declares `template <Isa> struct Loops { static void Run(...); };`, the *.simd.cc file
// defines the members and ends with `template struct Loops<simd::kIsa>;`, and callers write
// `JAX_MKL_DISPATCH(Loops, Run)(...)`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace jax_mkl {

// The build gives each its number as JAX_MKL_ISA. The baseline is portable C++, for x86-64 without
// AVX2 and for any processor that is not named here.
enum class Isa { kBaseline, kAvx2, kAvx512, kNeon };

// A build for tests may leave out x86-64's oldest or newest instruction sets, to compile sooner.
constexpr Isa NearestBuilt(Isa isa) {
#ifdef JAX_MKL_NEWEST_ISA
  return std::clamp(isa, Isa{JAX_MKL_OLDEST_ISA}, Isa{JAX_MKL_NEWEST_ISA});
#else
  return isa;
#endif
}

// That of ThisMachine().
Isa CurrentIsa();
const char* NameOf(Isa isa);

// How many floats a vector holds.
constexpr int LanesOf(Isa isa) { return isa == Isa::kAvx512 ? 16 : isa == Isa::kAvx2 ? 8 : 4; }
// For layouts and tilings that must suit every instruction set.
inline constexpr int64_t kMostLanes = LanesOf(Isa::kAvx512);
constexpr int RegistersOf(Isa isa) { return isa == Isa::kAvx512 || isa == Isa::kNeon ? 32 : 16; }

// What a target's `describe` calls a kernel of our own.
inline std::string LoopsName() { return std::string("loops:") + NameOf(CurrentIsa()); }

}  // namespace jax_mkl

#if defined(__x86_64__)
#define JAX_MKL_DISPATCH(Loops, member)                                                 \
  (::jax_mkl::CurrentIsa() == Isa::kAvx512 ? &Loops<NearestBuilt(Isa::kAvx512)>::member \
   : ::jax_mkl::CurrentIsa() == Isa::kAvx2 ? &Loops<NearestBuilt(Isa::kAvx2)>::member   \
                                           : &Loops<NearestBuilt(Isa::kBaseline)>::member)
#elif defined(__aarch64__)
#define JAX_MKL_DISPATCH(Loops, member) (&Loops<Isa::kNeon>::member)
#else
#define JAX_MKL_DISPATCH(Loops, member) (&Loops<Isa::kBaseline>::member)
#endif
