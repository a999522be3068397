#include "runtime/trust.h"
namespace jax_mkl {
std::vector<Usage> AllowList() { return {}; }
}  // namespace jax_mkl
namespace jax_mkl {
bool AllowListApplies() { return false; }
}  // namespace jax_mkl
