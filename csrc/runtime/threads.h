// Parallel loops on a thread pool that belongs to someone else (XLA).
#pragma once

#include <cstdint>
#include <functional>

namespace jax_mkl {

// Enough tasks that a thread which starts late or runs slowly holds up the others little.
inline constexpr int64_t kTasksPerThread = 8;

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads() = default;  // Serial.
  // `schedule` must outlive this object. A count of 0 means serial. With no `schedule`, work is
  // still split for `count` threads, but the caller does all of it.
  Threads(const Schedule* schedule, int64_t count);

  int count() const { return count_; }

  // As many of these threads as are worth using for a pass over `bytes` of memory. Fewer are worth
  // waking, and the rest help only amid other loops. That changes no result.
  Threads ForBytes(int64_t bytes) const;
  Threads AtMost(int64_t count) const;

  // Runs body(task, worker) for each task in [0, tasks) and returns when all are done. `worker` is
  // below count() and no two running tasks share one, so it can index scratch memory. Which worker
  // gets which task varies: for repeatable sums, keep partial results by task. The first exception
  // from a task is rethrown here.
  template <class Body>
  void For(int64_t tasks, const Body& body) const {
    if (count_ > 1 && tasks > 1) return Share(tasks, std::cref(body));
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
  }

 private:
  void Share(int64_t tasks, const std::function<void(int64_t, int)>& body) const;

  const Schedule* schedule_ = nullptr;
  int count_ = 1, worth_waking_ = 1;
};

// Caps the threads that each later call uses.
void LimitThreadsPerCall(int count);
int MostThreadsPerCall();

}  // namespace jax_mkl
