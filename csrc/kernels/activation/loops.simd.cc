#include "kernels/activation/loops.h"

#include "runtime/activation_simd.h"

namespace jax_mkl::activation {

template <Isa kTarget>
void Loops<kTarget>::Run(const Pass& pass, Range elements) {
  using namespace simd;
  constexpr int64_t kAhead = 4096;
  WithFloatType(pass.dtype, [&]<class T>(T) {
    const T* x = static_cast<const T*>(pass.x);
    const T* factor = static_cast<const T*>(pass.factor);
    T* result = static_cast<T*>(pass.result);
    WithActivation(pass.activation, [=](auto function) {
      ForVectors(elements.size(), [=](int64_t offset, int count) JAX_MKL_INLINE_LAMBDA {
        const int64_t at = elements.begin + offset;
        Prefetch(x + at, kAhead);
        Prefetch(result + at, kAhead);
        const F32 input = Load(x + at, count);
        if (!factor) return Store(result + at, function(input), count);
        Prefetch(factor + at, kAhead);
        Store(result + at, function.Backward(input, Load(factor + at, count)), count);
      });
    });
  });
}

template struct Loops<simd::kIsa>;

}  // namespace jax_mkl::activation
