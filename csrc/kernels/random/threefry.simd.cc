#include "kernels/random/threefry.h"

#include "runtime/simd.h"

namespace jax_mkl::random {

template <Isa kTarget>
void ThreefryLoops<kTarget>::Run(const uint32_t* key, Range elements, uint32_t* bits) {
  using namespace simd;
  static constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  // Each round waits for the one before, so several vectors go through them side by side.
  constexpr int kVectors = 4;
  const uint32_t keys[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd1'1bda};
  const auto high = static_cast<uint32_t>(elements.begin >> 32);
  for (int64_t first = elements.begin; first < elements.end; first += kVectors * kLanes) {
    U32 x[kVectors], y[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      x[v] = Splat(high + keys[0]);
      y[v] = (U32)Iota() + (static_cast<uint32_t>(first + v * kLanes) + keys[1]);
    }
#pragma GCC unroll 20
    for (uint32_t round = 0; round < 20; ++round) {
      const uint32_t injection = round / 4 + 1;
      const int rotation = kRotations[round / 4 % 2][round % 4];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        x[v] += y[v];
        y[v] = (y[v] << rotation | y[v] >> (32 - rotation)) ^ x[v];
        if (round % 4 < 3) continue;
        x[v] += keys[injection % 3];
        y[v] += keys[(injection + 1) % 3] + injection;
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t at = first + v * kLanes, count = std::min<int64_t>(elements.end - at, kLanes);
      if (count > 0) StoreRaw<uint32_t>(bits + at, x[v] ^ y[v], static_cast<int>(count));
    }
  }
}

template struct ThreefryLoops<simd::kIsa>;

}  // namespace jax_mkl::random
