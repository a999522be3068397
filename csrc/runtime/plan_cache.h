// Immutable plans, shared by all threads. The one used longest ago makes room for a new one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace jax_mkl {

inline constexpr int64_t kPlanCacheCapacity = 1024;

struct PlanCacheCounters {
  int64_t size, hits, misses, evictions;
};

// `build` runs without the lock, so two threads may both build a plan; one of the two is kept.
std::shared_ptr<const void> FindOrBuildPlan(
    const std::string& key, const std::function<std::shared_ptr<const void>()>& build);

PlanCacheCounters CountPlans();

}  // namespace jax_mkl
