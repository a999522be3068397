#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <vector>

#include "runtime/machine.h"
#include "runtime/team.h"

namespace jax_mkl {
namespace {

// Sharing a loop with a thread that is waiting for one takes about as long as streaming this much
// memory, and so does waking a thread.
constexpr int64_t kBytesPerWaitingThread = 40 << 10, kBytesPerSleepingThread = 192 << 10;

std::atomic<int> most_threads_per_call = std::numeric_limits<int>::max();

// The tasks of one parallel loop. A worker takes whatever is left, so any one can do them all.
class Loop {
 public:
  Loop(int64_t tasks, int workers, const std::function<void(int64_t, int)>& body)
      : body_(body), shares_(workers) {
    for (int worker = 0; worker < workers; ++worker) {
      shares_[worker].next.store(tasks * worker / workers, std::memory_order_relaxed);
      shares_[worker].end = tasks * (worker + 1) / workers;
    }
  }

  // Each worker starts on a contiguous share, then helps the others. Neighbouring tasks write
  // neighbouring memory, and two threads faulting on one huge page would both clear it.
  void Work(int worker, const Job::Recruit& recruit) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(worker + turn) % shares_.size()];
      // Many workers can read a spent share at once, but would have to write it in turn.
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        recruit();
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) Run(task, worker);
      }
    }
  }

  void RethrowError() {
    if (error_) std::rethrow_exception(std::move(error_));
  }

 private:
  struct alignas(kCacheLineBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void Run(int64_t task, int worker) {
    try {
      body_(task, worker);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const std::function<void(int64_t, int)>& body_;
  std::vector<Share> shares_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

Threads::Threads(const Schedule* schedule, int64_t count)
    : schedule_(schedule),
      count_(static_cast<int>(std::max<int64_t>(count, 1))),
      worth_waking_(count_) {}

Threads Threads::AtMost(int64_t count) const {
  Threads fewer = *this;
  fewer.count_ = static_cast<int>(std::clamp<int64_t>(count, 1, count_));
  return fewer;
}

Threads Threads::ForBytes(int64_t bytes) const {
  Threads fewer = AtMost(bytes / kBytesPerWaitingThread);
  fewer.worth_waking_ = AtMost(bytes / kBytesPerSleepingThread).count_;
  return fewer;
}

void Threads::Share(int64_t tasks, const std::function<void(int64_t, int)>& body) const {
  const int workers = static_cast<int>(std::min<int64_t>(count_, tasks));
  Loop loop(tasks, workers, body);
  if (schedule_) {
    RunOnTeam({*schedule_, workers, worth_waking_,
               [&loop](int worker, const Job::Recruit& recruit) { loop.Work(worker, recruit); }});
  } else {
    loop.Work(0, [] {});
  }
  loop.RethrowError();
}

void LimitThreadsPerCall(int count) { most_threads_per_call = count; }

int MostThreadsPerCall() { return most_threads_per_call.load(std::memory_order_relaxed); }

}  // namespace jax_mkl
