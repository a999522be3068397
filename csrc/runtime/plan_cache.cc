#include "runtime/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

namespace jax_mkl {
namespace {

struct Entry {
  std::shared_ptr<const void> plan;
  std::atomic<int64_t> last_use;
};

struct Cache {
  std::shared_mutex mutex;
  std::unordered_map<std::string, Entry> entries;
  std::atomic<int64_t> lookups = 0;  // Also the clock for Entry::last_use.
  int64_t misses = 0;
  int64_t evictions = 0;
};

Cache& TheCache() {
  // Never destroyed: XLA's threads can still be in a kernel while the process exits.
  static Cache* cache = new Cache;
  return *cache;
}

}  // namespace

std::shared_ptr<const void> FindOrBuildPlan(
    const std::string& key, const std::function<std::shared_ptr<const void>()>& build) {
  Cache& cache = TheCache();
  {
    std::shared_lock lock(cache.mutex);
    if (auto found = cache.entries.find(key); found != cache.entries.end()) {
      found->second.last_use.store(++cache.lookups, std::memory_order_relaxed);
      return found->second.plan;
    }
  }
  std::shared_ptr<const void> plan = build();
  std::shared_ptr<const void> evicted;  // Released after the lock is.
  std::unique_lock lock(cache.mutex);
  ++cache.misses;
  Entry& entry = cache.entries[key];
  if (!entry.plan) entry.plan = plan;
  entry.last_use = ++cache.lookups;
  if (std::ssize(cache.entries) > kPlanCacheCapacity) {
    const auto oldest = std::ranges::min_element(
        cache.entries, {}, [](const auto& item) { return item.second.last_use.load(); });
    evicted = std::move(oldest->second.plan);
    cache.entries.erase(oldest);
    ++cache.evictions;
  }
  return plan;
}

PlanCacheCounters CountPlans() {
  Cache& cache = TheCache();
  std::unique_lock lock(cache.mutex);
  return {std::ssize(cache.entries), cache.lookups - cache.misses, cache.misses, cache.evictions};
}

}  // namespace jax_mkl
