#include "runtime/guard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <new>

#include "runtime/array.h"
#include "runtime/settings.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#endif

namespace jax_mkl {
namespace {

// As XLA aligns its own buffers.
constexpr int64_t kAlignment = 64;
// Pages that are never touched cost only addresses.
constexpr int64_t kLeastMargin = 16 << 20;

std::atomic<bool> stray_write = false;

// 0xffa5ffa5 and 0xffa5 are signalling NaNs in float32 and bfloat16, and a NaN in float16.
using Pair [[gnu::may_alias]] = uint16_t;
constexpr Pair kPoison = 0xffa5;

}  // namespace

bool Guarding() {
  static const bool guarding = Setting("JAX_MKL_GUARD", {"0", "1"}) == "1";
  return guarding;
}

[[gnu::no_sanitize_address]] bool IsPoisoned(const std::byte* data, int64_t bytes) {
  // An array of bytes can end in the middle of a pair.
  const bool odd = bytes % 2;
  if (odd && *data != std::byte{kPoison >> 8}) return false;
  const Pair* pairs = reinterpret_cast<const Pair*>(data + odd);
  Pair changes = 0;
  for (int64_t at = 0; at < bytes / 2; ++at) changes |= pairs[at] ^ kPoison;
  return changes == 0;
}

void NoteStrayWrite() { stray_write = true; }

bool TakeStrayWrite() { return stray_write.exchange(false); }

template <class Body>
void Fenced::ForFences(const Body& body) const {
  for (int64_t part = 0; part < parts_; ++part) {
    std::byte* const start = data() + part * stride();
    body(start - before_, before_);
    body(start + bytes_, room_ - before_ - bytes_);
  }
}

Fenced::Fenced(Beyond beyond, int64_t bytes_per_part, int64_t parts)
    : bytes_(bytes_per_part), parts_(parts) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const bool slack = beyond == Beyond::kSlack;
  // A part ends as close to its guard pages as its alignment lets it.
  const int64_t to_end = RoundUp(bytes_, kAlignment) + (slack ? page : 0);
  room_ = RoundUp(to_end, page) + page;
  before_ = room_ - to_end;
  margin_ = kLeastMargin + room_;
  void* mapping = mmap(nullptr, mapped_bytes(), slack ? PROT_READ | PROT_WRITE : PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<std::byte*>(mapping);
  for (int64_t part = 0; part < parts_; ++part) {
    std::byte* const room = mapping_ + margin_ + part * stride();
    if (mprotect(room, room_, PROT_READ | PROT_WRITE) != 0) {
      munmap(mapping_, mapped_bytes());
      throw std::bad_alloc();
    }
    std::fill_n(reinterpret_cast<uint16_t*>(room), room_ / 2, kPoison);
  }
  ForFences([](std::byte* fence, int64_t bytes) { ASAN_POISON_MEMORY_REGION(fence, bytes); });
}

Fenced::~Fenced() {
  ForFences([](std::byte* fence, int64_t bytes) { ASAN_UNPOISON_MEMORY_REGION(fence, bytes); });
  munmap(mapping_, mapped_bytes());
}

bool Fenced::intact() const {
  bool intact = true;
  ForFences([&](std::byte* fence, int64_t bytes) { intact &= IsPoisoned(fence, bytes); });
  return intact;
}

}  // namespace jax_mkl
