// Kernels report bad input by throwing; the FFI entry point turns that into a returned error.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_mkl {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// The message is put together only on failure, so a check is cheap enough for every call.
template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    Refuse(parts...);
  }
}

}  // namespace jax_mkl
