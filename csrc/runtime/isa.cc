#include "runtime/isa.h"

#include <oneapi/dnnl/dnnl.h>

namespace jax_mkl {
namespace {

Isa Detect() {
#if defined(__x86_64__)
  // oneDNN's values are sets of feature bits.
  const auto has = [](int wanted) { return (dnnl_get_effective_cpu_isa() & wanted) == wanted; };
  if (has(dnnl_cpu_isa_avx512_core)) return Isa::kAvx512;
  if (has(dnnl_cpu_isa_avx2) && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

}  // namespace

Isa CurrentIsa() {
  static const Isa isa = Detect();
  return isa;
}

const char* NameOf(Isa isa) {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(isa)];
}

}  // namespace jax_mkl
