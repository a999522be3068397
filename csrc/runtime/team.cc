#include "runtime/team.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <memory>
#include <new>
#include <numeric>
#include <thread>

#include "runtime/machine.h"
#include "runtime/settings.h"
#include "runtime/spin.h"

namespace jax_mkl {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A waiting helper holds a thread that XLA may need, and the pool cannot say whether it does. So a
// helper leaves if no loop follows the last within about the time that waking it would take,
constexpr microseconds kLongestGap(50);
// if it has had no work for this long, since a loop's last tasks are slow or loops are narrow,
constexpr microseconds kLongestIdle(300);
// and in any case after this long, so that what is queued on the pool gets its turn.
constexpr microseconds kLongestStay(4000);
// The last tasks usually end within this time, which is cheaper to spin through than to sleep.
constexpr microseconds kSpinForLastTasks(200);
// Each thread wakes this many others, which takes it a system call for each.
constexpr int kInvitesEach = 8;
constexpr int kMostWorkers = 1024;

// A bit for each team that is running a loop.
alignas(kCacheLineBytes) std::atomic<uint64_t> busy_teams = 0;
constexpr int kTeams = 64;
alignas(kCacheLineBytes) std::atomic<int> usable_cores = 1;
std::atomic<bool> helpers_wait = false;

// A helper keeps its number from loop to loop, and so meets the data that it has in cache.
class Team {
 public:
  void Lead(const Job& job) {
    job_ = &job;
    const int woken = Clock::now() - last_end_ < kLongestGap ? job.workers : job.worth_waking;
    wanted_ = std::min({woken, job.workers, kMostWorkers});
    gate_.fetch_or(kOpen);
    const uint32_t loop = notice_.load(std::memory_order_relaxed).loop + 1;
    notice_ = {loop, job.workers};
    Work(0);
    gate_.fetch_and(~kOpen);
    const auto deadline = Clock::now() + kSpinForLastTasks;
    Spin spin;
    for (uint32_t inside; (inside = gate_.load()) != 0;) {
      if (spin.Turn() && Clock::now() > deadline) gate_.wait(inside);
    }
    notice_.store({loop, 0}, std::memory_order_relaxed);
    last_end_ = Clock::now();
  }

  int helpers() const { return std::accumulate(std::begin(seats_), std::end(seats_), 0); }

 private:
  struct alignas(8) Notice {
    uint32_t loop = 0;
    int32_t workers = 0;  // 0 once the loop is over.
  };
  static constexpr uint32_t kOpen = 1u << 31;

  void Work(int worker) {
    job_->work(worker, [this, worker] { Recruit(worker); });
  }

  // Helpers form a tree, in which each invites those below it.
  void Recruit(int worker) {
    const int first = worker * kInvitesEach + 1;
    for (int other = first; other < std::min(first + kInvitesEach, wanted_); ++other) {
      if (seats_[other]) continue;
      if (other * RunningJobs() >= std::max(usable_cores.load(), job_->workers)) return;
      if (seats_[other].exchange(true)) continue;
      try {
        job_->schedule([this, other] { Help(other); });
      } catch (const std::bad_alloc&) {
        seats_[other] = false;  // Those who did come are using the job, so this must not unwind.
      }
    }
  }

  // Joins the loop that is running when the pool gets round to it, and those that follow.
  void Help(int worker) {
    const auto end_of_stay = Clock::now() + kLongestStay;
    for (;;) {
      const uint32_t loop = notice_.load().loop;
      if ((gate_.fetch_add(1) & kOpen) && worker < job_->workers) Work(worker);
      if (gate_.fetch_sub(1) == 1) gate_.notify_one();
      if (Await(worker, loop, end_of_stay)) continue;
      seats_[worker] = false;
      // A loop that began just now has found the seat taken, and has invited nobody.
      if (!Wants(notice_, worker, loop) || seats_[worker].exchange(true)) return;
    }
  }

  static bool Wants(Notice notice, int worker, uint32_t last_loop) {
    return notice.loop != last_loop && worker < notice.workers;
  }

  // Whether another loop has work for this helper before it must leave.
  bool Await(int worker, uint32_t last_loop, Clock::time_point end_of_stay) const {
    auto last_running = Clock::now();
    const auto deadline = std::min(end_of_stay, last_running + kLongestIdle);
    if (last_running >= deadline || !HasSpareCore(worker)) return false;
    for (Spin spin;;) {
      const Notice notice = notice_.load(std::memory_order_relaxed);
      if (Wants(notice, worker, last_loop)) return true;
      if (!spin.Turn()) continue;
      const auto now = Clock::now();
      if (notice.workers > 0) last_running = now;
      if (now > std::min(deadline, last_running + kLongestGap) || !HasSpareCore(worker)) {
        return false;
      }
    }
  }

  bool HasSpareCore(int worker) const {
    return helpers_wait && (worker + 1) * RunningJobs() <= usable_cores;
  }

  // With this team's, be it running or expected.
  int RunningJobs() const;

  // Helpers spin on this, so it has a cache line that changes only twice in a loop.
  alignas(kCacheLineBytes) std::atomic<Notice> notice_;
  // kOpen, and the number of helpers inside. The job lives until the gate is shut and all are out.
  alignas(kCacheLineBytes) std::atomic<uint32_t> gate_ = 0;
  alignas(kCacheLineBytes) const Job* job_ = nullptr;
  int wanted_ = 0;  // How many workers to recruit.
  Clock::time_point last_end_;
  // Whether a worker's number belongs to a helper, which may still be queued.
  alignas(kCacheLineBytes) std::atomic<bool> seats_[kMostWorkers] = {};
};

// Nothing here has a destructor, so helpers may still be waiting while the process exits.
constinit Team teams[kTeams];

int Team::RunningJobs() const {
  return std::popcount(busy_teams.load(std::memory_order_relaxed) | uint64_t{1} << (this - teams));
}

// A forked process has none of the helpers, and would wait for one that was at a gate.
[[maybe_unused]] const int forgets_helpers = pthread_atfork(nullptr, nullptr, [] {
  for (Team& team : teams) {
    if (team.helpers() > 0) std::construct_at(&team);
  }
  busy_teams = 0;
});

}  // namespace

void RunOnTeam(const Job& job) {
  // The first free team, since XLA moves a program from thread to thread between its calls.
  uint64_t busy = busy_teams.load(std::memory_order_relaxed);
  do {
    if (std::countr_one(busy) == kTeams) return job.work(0, [] {});
  } while (!busy_teams.compare_exchange_weak(busy, busy | (busy + 1)));
  const int index = std::countr_one(busy);
  teams[index].Lead(job);
  busy_teams.fetch_and(~(uint64_t{1} << index));
}

void SetUsableCores(int cores) {
  helpers_wait = Setting("JAX_MKL_SPIN", {"1", "0"}) == "1";
  usable_cores = cores;
}

int CountHelpers() {
  int count = 0;
  for (const Team& team : teams) count += team.helpers();
  return count;
}

}  // namespace jax_mkl
