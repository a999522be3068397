#include "runtime/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "runtime/errors.h"
#include "runtime/onednn_entry.h"
#include "runtime/platform.h"

namespace jax_mkl {
namespace {

const IsaLevel& LevelInForce() {
  static const IsaLevel level = OneDnnIsaLevel().value_or(ProcessorIsaLevel());
  return level;
}

Isa IsaWith([[maybe_unused]] const X86Features& here) {
#if defined(__x86_64__)
  if (here.avx512) return Isa::kAvx512;
  if (here.avx2 && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#elif defined(__aarch64__)
  return Isa::kNeon;
#endif
  return Isa::kBaseline;
}

// Some hypervisors report no caches. Nearly every 64-bit core has at least these.
constexpr int64_t kUsualL1Bytes = 32 << 10, kUsualL2Bytes = 256 << 10;

Machine ReadMachine() {
  const X86Features here = LevelInForce().features;
  const platform::CacheSizes caches = platform::CachesOfOneCore();
  int64_t l1 = std::max(caches.l1_bytes, kUsualL1Bytes);
  int64_t l2 = std::max(caches.l2_bytes, kUsualL2Bytes);
  if (const char* text = std::getenv("JAX_MKL_CACHE_KB"); text && *text) {
    int first = 0, second = 0;
    char rest;
    Require(std::sscanf(text, "%6d,%6d%c", &first, &second, &rest) == 2 && 4 <= first &&
                first <= second && second <= 65536,
            "JAX_MKL_CACHE_KB must be two sizes from 4 to 65536 in order, as in 32,1024, got '",
            text, "'");
    l1 = int64_t{first} << 10;
    l2 = int64_t{second} << 10;
  }
  const Isa isa = NearestBuilt(IsaWith(here));
  Machine machine{isa,           l1,           l2,      here.vnni && isa != Isa::kBaseline,
                  here.bfloat16, here.float16, here.amx};
  machine.dotprod = LevelInForce().arm.dotprod;
  machine.i8mm = LevelInForce().arm.i8mm;
  return machine;
}

}  // namespace

const Machine& ThisMachine() {
  static const Machine machine = ReadMachine();
  return machine;
}

Isa CurrentIsa() { return ThisMachine().isa; }

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "neon"};
  return kNames[static_cast<int>(isa)];
}

const char* OneDnnIsaName() { return LevelInForce().name; }

}  // namespace jax_mkl
