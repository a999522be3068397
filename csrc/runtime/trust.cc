#include "runtime/trust.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <sstream>

#include "runtime/plan_cache.h"
#include "runtime/settings.h"

namespace jax_mkl {
namespace {

constexpr size_t kMostFailuresKept = 32;

bool IsAllowed(const Usage& usage) {
  static const auto* allowed = new auto(AllowListApplies() ? AllowList() : std::vector<Usage>());
  return std::ranges::any_of(*allowed, [&](const Usage& entry) {
    return entry.operation == usage.operation && entry.implementation == usage.implementation &&
           entry.dtype == usage.dtype && (usage.kinds & ~entry.kinds) == 0;
  });
}

struct Trials {
  std::mutex mutex;
  TrialRecord record;
};

Trials& TheTrials() {
  // Never destroyed: XLA's threads can still be in a kernel while the process exits.
  static Trials* trials = new Trials;
  return *trials;
}

void Record(const std::string& trial, bool passed) {
  auto& [mutex, record] = TheTrials();
  std::lock_guard lock(mutex);
  ++(passed ? record.passed : record.failed);
  if (!passed && record.first_failures.size() < kMostFailuresKept) {
    record.first_failures.push_back(trial);
  }
}

}  // namespace

bool MayRun(const Usage& usage, bool known_fault, const std::function<bool()>& passes_trial) {
  // The other policies show whether a trial catches a known fault, and whether it is still there.
  static const std::string_view policy = Setting("JAX_MKL_ONEDNN_TRUST", {"list", "trial", "all"});
  if (policy == "all") return true;
  if (policy == "list" && (known_fault || IsAllowed(usage))) return !known_fault;
  return passes_trial();
}

bool TryOnce(const Usage& usage, const std::vector<int64_t>& problem,
             const std::function<bool()>& trial) {
  std::ostringstream text;
  text << usage.operation << ' ' << usage.dtype << ' ' << usage.implementation;
  for (int64_t number : problem) text << ' ' << number;
  const std::string key = text.str();
  try {
    // No plan's key is text, so the two cannot collide.
    const auto verdict = FindOrBuildPlan(key, [&] {
      const bool passed = trial();
      Record(key, passed);
      return std::make_shared<const bool>(passed);
    });
    return *static_cast<const bool*>(verdict.get());
  } catch (const std::bad_alloc&) {
    return false;
  }
}

TrialRecord RecordOfTrials() {
  auto& [mutex, record] = TheTrials();
  std::lock_guard lock(mutex);
  return record;
}

}  // namespace jax_mkl
