#include "runtime/machine.h"

#include <oneapi/dnnl/dnnl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "runtime/errors.h"

namespace jax_mkl {
namespace {

// Older headers lack these two.
constexpr int kAvx10 = 0x201ff, kAvx10WithAmx = 0x22fff;
#if DNNL_VERSION_MINOR >= 13
static_assert(kAvx10 == dnnl_cpu_isa_avx10_2 && kAvx10WithAmx == dnnl_cpu_isa_avx10_2_amx_2);
#endif

// oneDNN's values are sets of bits, and most hold the bits of those that they extend.
constexpr bool Extends(int isa, int other) { return (isa & other) == other; }

struct Features {
  bool avx2, avx512, vnni, bfloat16, float16, amx;
  constexpr bool operator==(const Features&) const = default;
};

constexpr Features FeaturesOf(int isa) {
  return {Extends(isa, dnnl_cpu_isa_avx2), Extends(isa, dnnl_cpu_isa_avx512_core),
          Extends(isa, dnnl_cpu_isa_avx512_core_vnni) || Extends(isa, dnnl_cpu_isa_avx2_vnni),
          Extends(isa, dnnl_cpu_isa_avx512_core_bf16),
          // AVX10.2 with AMX has AMX's float16, but not its bit.
          Extends(isa, dnnl_cpu_isa_avx512_core_amx_fp16) || Extends(isa, kAvx10WithAmx),
          Extends(isa, dnnl_cpu_isa_avx512_core_amx) || Extends(isa, kAvx10WithAmx)};
}

struct KnownIsa {
  int value;
  const char* name;
  Features features;  // As the header's comments describe it.
};

constexpr KnownIsa kKnownIsas[] = {
    {dnnl_cpu_isa_sse41, "SSE41", {0, 0, 0, 0, 0, 0}},
    {dnnl_cpu_isa_avx, "AVX", {0, 0, 0, 0, 0, 0}},
    {dnnl_cpu_isa_avx2, "AVX2", {1, 0, 0, 0, 0, 0}},
    {dnnl_cpu_isa_avx2_vnni, "AVX2_VNNI", {1, 0, 1, 0, 0, 0}},
    {dnnl_cpu_isa_avx2_vnni_2, "AVX2_VNNI_2", {1, 0, 1, 0, 0, 0}},
    {dnnl_cpu_isa_avx512_core, "AVX512_CORE", {1, 1, 0, 0, 0, 0}},
    {dnnl_cpu_isa_avx512_core_vnni, "AVX512_CORE_VNNI", {1, 1, 1, 0, 0, 0}},
    {dnnl_cpu_isa_avx512_core_bf16, "AVX512_CORE_BF16", {1, 1, 1, 1, 0, 0}},
    {dnnl_cpu_isa_avx512_core_fp16, "AVX512_CORE_FP16", {1, 1, 1, 1, 0, 0}},
    {dnnl_cpu_isa_avx512_core_amx, "AVX512_CORE_AMX", {1, 1, 1, 1, 0, 1}},
    {dnnl_cpu_isa_avx512_core_amx_fp16, "AVX512_CORE_AMX_FP16", {1, 1, 1, 1, 1, 1}},
    {kAvx10, "AVX10_2", {1, 1, 1, 1, 0, 0}},
    {kAvx10WithAmx, "AVX10_2_AMX_2", {1, 1, 1, 1, 1, 1}},
};
// No one machine can test the masks, so the compiler does, against the header in use.
static_assert(std::ranges::all_of(kKnownIsas, [](const KnownIsa& isa) {
  return FeaturesOf(isa.value) == isa.features;
}));

Isa IsaWith([[maybe_unused]] const Features& here) {
#if defined(__x86_64__)
  if (here.avx512) return Isa::kAvx512;
  if (here.avx2 && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

// Some hypervisors report no caches. Nearly every x86-64 core has at least these.
constexpr int64_t kUsualL1Bytes = 32 << 10, kUsualL2Bytes = 256 << 10;

Machine ReadMachine() {
  const Features here = FeaturesOf(dnnl_get_effective_cpu_isa());
  int64_t l1 = std::max<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), kUsualL1Bytes);
  int64_t l2 = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), kUsualL2Bytes);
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
  const Isa isa = IsaWith(here);
  return {isa, l1, l2, here.vnni && isa != Isa::kBaseline, here.bfloat16, here.float16, here.amx};
}

}  // namespace

const Machine& ThisMachine() {
  static const Machine machine = ReadMachine();
  return machine;
}

Isa CurrentIsa() { return ThisMachine().isa; }

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

const char* OneDnnIsaName() {
  const int value = dnnl_get_effective_cpu_isa();
  const KnownIsa* found = std::ranges::find(kKnownIsas, value, &KnownIsa::value);
  return found == std::end(kKnownIsas) ? "other" : found->name;
}

}  // namespace jax_mkl
