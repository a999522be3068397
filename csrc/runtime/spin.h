// Waiting for another thread without going to sleep.
#pragma once

#include <thread>

namespace jax_mkl {

class Spin {
 public:
  // Call this between two looks at what is awaited. Every microsecond or so it offers the core to
  // any thread that needs it, which may be the awaited one, and then gives true.
  bool Turn() {
    if (++turns_ % kTurnsPerYield == 0) {
      std::this_thread::yield();
      return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
    return false;
  }

 private:
  static constexpr unsigned kTurnsPerYield = 64;
  unsigned turns_ = 0;
};

}  // namespace jax_mkl
