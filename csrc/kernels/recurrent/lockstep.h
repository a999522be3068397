// Work in phases, each made of parts that need all parts of the phase before.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "runtime/machine.h"

namespace jax_mkl::recurrent {

// A barrier would wait for threads that the pool may never start. Here a thread takes its own part
// of a phase and then any that nobody has taken, so it waits only for parts that are running, and
// one thread alone can do everything.
class Lockstep {
 public:
  Lockstep(int64_t phases, int64_t parts) : phases_(phases), next_phase_(parts) {}

  // Calls body(phase, part), which must not throw, and returns when the last phase is done.
  template <class Body>
  void Join(int64_t own_part, const Body& body) {
    const int64_t parts = std::ssize(next_phase_);
    for (int64_t phase; (phase = done_.value.load(std::memory_order_acquire) / parts) < phases_;) {
      for (int64_t turn = 0; turn < parts; ++turn) {
        const int64_t part = (own_part + turn) % parts;
        std::atomic<int64_t>& next = next_phase_[part].value;
        int64_t expected = phase;
        if (next.load(std::memory_order_relaxed) == phase &&
            next.compare_exchange_strong(expected, phase + 1, std::memory_order_relaxed)) {
          body(phase, part);
          done_.value.fetch_add(1, std::memory_order_release);
        }
      }
      const int64_t end = (phase + 1) * parts;
      for (int64_t spins = 0; done_.value.load(std::memory_order_relaxed) < end; ++spins) {
        if (spins > kSpins) std::this_thread::yield();
      }
    }
  }

 private:
  // A few microseconds. Parts are equal, so a longer wait means that a thread has lost its core.
  static constexpr int64_t kSpins = 1 << 14;

  struct alignas(kCacheLineBytes) Counter {
    std::atomic<int64_t> value = 0;
  };

  int64_t phases_;
  std::vector<Counter> next_phase_;
  Counter done_;
};

}  // namespace jax_mkl::recurrent
