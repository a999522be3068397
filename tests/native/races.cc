// The runtime's shared state under load, for ThreadSanitizer. Every thread of a small pool is
// itself a caller, as under XLA, so a loop that waited for a helper to start would never end.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "kernels/recurrent/lockstep.h"
#include "runtime/memory.h"
#include "runtime/plan_cache.h"
#include "runtime/threads.h"

namespace jax_mkl {
namespace {

constexpr int kPoolThreads = 4;
constexpr int kCallers = 12;

class Pool {
 public:
  Pool() {
    for (int i = 0; i < kPoolThreads; ++i) threads_.emplace_back([this] { Work(); });
  }

  // Returns once the queue is empty.
  ~Pool() {
    Change([this] { closing_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }

  void Schedule(std::function<void()> task) {
    Change([&] { tasks_.push_back(std::move(task)); });
  }

 private:
  void Change(const std::function<void()>& change) {
    std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  void Work() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

std::atomic<int> failures = 0;

void Expect(bool condition, const char* what) {
  if (!condition && failures++ == 0) std::fprintf(stderr, "failed: %s\n", what);
}

void OneCall(const Threads& threads, int64_t number) {
  const int64_t key = number % (2 * kPlanCacheCapacity);
  const auto plan = std::static_pointer_cast<const int64_t>(
      FindOrBuildPlan(std::to_string(key), [&] { return std::make_shared<int64_t>(key); }));
  const Scratch scratch(64 + number % 5000, threads.count());
  std::vector<int64_t> results(1 + number % 37, -1);
  const bool throws = number % 11 == 0;
  bool caught = false;
  try {
    threads.For(std::ssize(results), [&](int64_t task, int worker) {
      *scratch.get<int64_t>(worker) = *plan;
      std::this_thread::yield();
      results[task] = *scratch.get<int64_t>(worker);
      if (throws) throw std::runtime_error("from a task");
    });
  } catch (const std::runtime_error&) {
    caught = true;
  }
  Expect(caught == throws, "a task's exception reaches the caller");
  Expect(throws || std::ranges::count(results, key) == std::ssize(results), "every task runs");
}

// Each part reads what all parts wrote in the phase before.
void InLockstep(const Threads& threads) {
  constexpr int64_t kPhases = 5;
  int64_t written[2][kPoolThreads] = {};
  recurrent::Lockstep lockstep(kPhases, kPoolThreads);
  threads.For(kPoolThreads, [&](int64_t task, int) {
    lockstep.Join(task, [&](int64_t phase, int64_t part) {
      written[(phase + 1) % 2][part] = std::ranges::min(written[phase % 2]) + 1;
    });
  });
  Expect(std::ranges::count(written[kPhases % 2], kPhases) == kPoolThreads, "phases keep order");
}

}  // namespace
}  // namespace jax_mkl

int main(int, char** arguments) {
  using namespace jax_mkl;
  const int calls = std::atoi(arguments[1]);
  Threads::Schedule schedule;
  {
    Pool pool;
    schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    std::vector<std::jthread> outsiders;
    for (int caller = 0; caller < kCallers; ++caller) {
      const auto run = [&, caller] {
        const Threads threads(&schedule, kPoolThreads);
        for (int i = 0; i < calls; ++i) {
          OneCall(threads, i * 7 + caller * 331);
          if (i % 4 == 0) InLockstep(threads);
        }
      };
      caller % 2 ? pool.Schedule(run) : void(outsiders.emplace_back(run));
    }
  }
  const PlanCacheCounters plans = CountPlans();
  Expect(plans.hits + plans.misses == int64_t{kCallers} * calls, "every look-up is counted");
  Expect(plans.size == kPlanCacheCapacity && plans.evictions > 0, "the cache is bounded");
  return failures != 0;
}
