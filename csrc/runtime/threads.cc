#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <limits>
#include <memory>
#include <thread>
#include <vector>

#include "runtime/machine.h"

namespace jax_mkl {
namespace {

// Waking a thread takes about as long as streaming this much memory.
constexpr int64_t kBytesPerThread = 192 << 10;
// The last tasks usually end within this time, which is cheaper to spin through than to sleep.
constexpr auto kSpinTime = std::chrono::microseconds(200);

std::atomic<int> most_threads_per_call = std::numeric_limits<int>::max();

// One parallel loop. The caller may itself be a pool thread, and every other pool thread may be
// such a caller too, so it never waits for a helper to start: it takes whatever tasks are left, and
// waits only for those already running. A helper that starts late finds nothing to do, and keeps
// this object, but not the body, alive.
class Loop {
 public:
  Loop(int64_t tasks, int workers, const std::function<void(int64_t, int)>& body)
      : body_(&body), shares_(workers), unfinished_(tasks) {
    for (int worker = 0; worker < workers; ++worker) {
      shares_[worker].next = tasks * worker / workers;
      shares_[worker].end = tasks * (worker + 1) / workers;
    }
  }

  // Each worker starts on a contiguous share, then helps the others. Neighbouring tasks write
  // neighbouring memory, and two threads faulting on one huge page would both clear it.
  void Work(int worker) {
    int64_t finished = 0;
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(worker + turn) % shares_.size()];
      for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        Run(task, worker);
        ++finished;
      }
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
  }

  void Finish() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int64_t left; (left = unfinished_.load()) != 0;) {
      if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      } else {
        unfinished_.wait(left);
      }
    }
    if (error_) std::rethrow_exception(std::move(error_));
  }

 private:
  struct alignas(kCacheLineBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void Run(int64_t task, int worker) {
    try {
      (*body_)(task, worker);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const std::function<void(int64_t, int)>* body_;
  std::vector<Share> shares_;
  std::atomic<int64_t> unfinished_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

Threads::Threads(const Schedule* schedule, int64_t count)
    : schedule_(schedule), count_(static_cast<int>(std::max<int64_t>(count, 1))) {}

Threads Threads::AtMost(int64_t count) const {
  return Threads(schedule_, std::min<int64_t>(count, count_));
}

Threads Threads::ForBytes(int64_t bytes) const { return AtMost(bytes / kBytesPerThread); }

void Threads::Share(int64_t tasks, const std::function<void(int64_t, int)>& body) const {
  const int workers = static_cast<int>(std::min<int64_t>(count_, tasks));
  const auto loop = std::make_shared<Loop>(tasks, workers, body);
  try {
    for (int worker = 1; schedule_ && worker < workers; ++worker) {
      (*schedule_)([loop, worker] { loop->Work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that did start are using the body, so carry on with fewer rather than unwind.
  }
  loop->Work(0);
  loop->Finish();
}

void LimitThreadsPerCall(int count) { most_threads_per_call = count; }

int MostThreadsPerCall() { return most_threads_per_call.load(std::memory_order_relaxed); }

}  // namespace jax_mkl
