// Memory that shows a stray access. Sanitizers cannot see into oneDNN's generated code; this can.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_mkl {

// Whether JAX_MKL_GUARD=1 asks for every array of every call to be fenced.
bool Guarding();

// Poison is a pattern that is NaN in every float type, and that no arithmetic gives back. The
// memory must end at an even address.
bool IsPoisoned(const std::byte* data, int64_t bytes);

// Keeps a stray write for the handler to report, since a destructor cannot throw.
void NoteStrayWrite();
// Whether there has been one since this was last asked.
bool TakeStrayWrite();

// Poisoned, 64-byte-aligned buffers, each with more poison around it.
class Fenced {
 public:
  // What lies past that poison.
  enum class Beyond {
    kGuardPages,  // Any access ends the process.
    kSlack,       // Memory that nothing else uses, so that the process survives an overrun.
  };

  // Throws std::bad_alloc when the memory cannot be had.
  Fenced(Beyond beyond, int64_t bytes_per_part, int64_t parts = 1);
  ~Fenced();
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;

  std::byte* data() const { return mapping_ + margin_ + before_; }
  int64_t stride() const { return room_ + margin_; }  // From one part to the next.
  // Whether the poison around every part is as it was.
  bool intact() const;

 private:
  template <class Body>
  void ForFences(const Body& body) const;
  int64_t mapped_bytes() const { return margin_ + parts_ * stride(); }

  int64_t bytes_, parts_;
  int64_t margin_;  // The guard pages or the slack on each side of a part's room.
  int64_t room_;    // Whole pages that hold one part and its poison.
  int64_t before_;  // Where a part starts in its room.
  std::byte* mapping_;
};

}  // namespace jax_mkl
