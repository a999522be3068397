// The runtime's shared state under load, for ThreadSanitizer. Every thread of a small pool is
// itself a caller, as under XLA, so a loop that waited for a helper to start would never end.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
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
#include "runtime/team.h"
#include "runtime/threads.h"

namespace jax_mkl {
namespace {

constexpr int kPoolThreads = 4;
constexpr int kCallers = 12;

class Pool {
 public:
  explicit Pool(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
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

// A pool that starts nothing by itself.
void WithABusyPool() {
  std::vector<std::function<void()>> queued;
  const Threads::Schedule schedule = [&](std::function<void()> task) { queued.push_back(task); };
  const Threads threads(&schedule, 3);
  for (int loop = 0; loop < 10; ++loop) threads.For(5, [](int64_t, int) {});
  Expect(queued.size() == 2 && CountHelpers() == 2, "a queued helper is not asked for again");

  const pid_t child = fork();
  if (child == 0) _exit(CountHelpers());
  int status = -1;
  Expect(waitpid(child, &status, 0) == child && status == 0, "a forked process has no helpers");

  std::vector<int> workers(3, -1);
  threads.For(3, [&](int64_t task, int worker) {
    workers[task] = worker;
    if (task == 0) std::jthread late(queued[1]);
  });
  Expect(workers == std::vector{0, 2, 2}, "a late helper joins a later loop, under its number");
  queued[0]();
}

void WithNoCoreToSpare() {
  SetUsableCores(2);
  std::vector<std::function<void()>> queued;
  const Threads::Schedule schedule = [&](std::function<void()> task) { queued.push_back(task); };
  const Threads threads(&schedule, 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Threads brief = threads.ForBytes(128 << 10);
  brief.For(2, [](int64_t, int) {});
  Expect(brief.count() == 2 && queued.empty(), "a brief loop on its own wakes nobody");

  std::atomic<int> stage = 0;
  const auto await = [&](int wanted) {
    while (stage < wanted) std::this_thread::yield();
  };
  std::jthread other([&] {
    threads.For(2, [&](int64_t task, int) {
      if (task == 0) stage = 1, await(2);
    });
    stage = 3;
  });
  await(1);
  threads.For(2, [&](int64_t task, int) {
    Expect(std::ssize(queued) == 1 + task, "a loop asks for help once a core falls free");
    if (task == 0) stage = 2, await(3);
  });
  for (const auto& helper : queued) helper();
}

// As XLA's pool does when its queue is full.
void WithAPoolThatRunsTasksAtOnce() {
  constexpr int kWorkers = 100;
  int depth = 0, deepest = 0;
  const Threads::Schedule schedule = [&](std::function<void()> task) {
    deepest = std::max(deepest, ++depth);
    task();
    --depth;
  };
  std::vector<int> runs(kWorkers);
  Threads(&schedule, kWorkers).For(kWorkers, [&](int64_t task, int) { ++runs[task]; });
  Expect(deepest == 3, "helpers invite each other, in a shallow tree");
  Expect(std::ranges::count(runs, 1) == kWorkers, "every task runs once");
}

// This ends only if helpers give their threads back although loops keep coming.
void WithOtherWorkQueued() {
  std::atomic<bool> helped = false, other_work_done = false;
  Pool pool(1);
  const Threads::Schedule schedule = [&](std::function<void()> task) { pool.Schedule(task); };
  const auto loop = [&] {
    Threads(&schedule, 2).For(2, [&](int64_t, int worker) {
      if (worker > 0) helped = true;
      std::this_thread::yield();
    });
  };
  while (!helped) loop();
  pool.Schedule([&] { other_work_done = true; });
  while (!other_work_done) loop();
}

// Each holds a team, and there are fewer teams than these.
void NestedLoops(const Threads& threads, int depth, std::atomic<int>& leaves) {
  threads.For(2, [&](int64_t task, int) {
    task == 0 && depth > 1 ? NestedLoops(threads, depth - 1, leaves) : void(++leaves);
  });
}

}  // namespace
}  // namespace jax_mkl

int main(int, char** arguments) {
  using namespace jax_mkl;
  const int calls = std::atoi(arguments[1]);
  WithNoCoreToSpare();
  SetUsableCores(kPoolThreads * kCallers);
  WithABusyPool();
  WithAPoolThatRunsTasksAtOnce();
  WithOtherWorkQueued();
  Threads::Schedule schedule;
  {
    Pool pool(kPoolThreads);
    schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    std::atomic<int> leaves = 0;
    NestedLoops(Threads(&schedule, kPoolThreads), 70, leaves);
    Expect(leaves == 71, "loops within loops all run");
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
  Expect(CountHelpers() == 0, "helpers leave when loops stop");
  const PlanCacheCounters plans = CountPlans();
  Expect(plans.hits + plans.misses == int64_t{kCallers} * calls, "every look-up is counted");
  Expect(plans.size == kPlanCacheCapacity && plans.evictions > 0, "the cache is bounded");
  return failures != 0;
}
