// The target of random bits: (keys) -> (bits). Each key of two words fills its part of the result.
#include "kernels/random/threefry.h"

#include <algorithm>

#include "runtime/errors.h"
#include "runtime/target.h"

namespace jax_mkl::random {
namespace {

// It divides 2^32, so the high word of the index is the same throughout a task.
constexpr int64_t kTaskSize = 8 << 10;

class Threefry {
 public:
  explicit Threefry(Call& call) : call_(call), keys_(call.Operand(0)), bits_(call.Result(0)) {
    call.RequireCounts(1, 1);
    Require(keys_.dtype == DType::kU32 && keys_.rank() >= 1 && keys_.dims.back() == 2,
            "the keys must be uint32, with a last axis of 2 entries, got ", keys_);
    const Dims batch = keys_.dims.first(keys_.rank() - 1);
    Require(bits_.dtype == DType::kU32 && bits_.dims.size() >= batch.size() &&
                std::ranges::equal(bits_.dims.first(batch.size()), batch),
            "the bits must be uint32, and start with the other axes of the keys ", keys_, ", got ",
            bits_);
  }

  std::string Name() const { return LoopsName(); }

  void Run() const {
    if (bits_.size() == 0) return;
    const int64_t keys = keys_.size() / 2, each = bits_.size() / keys;
    const int64_t parts = CeilDiv(each, kTaskSize);
    const auto loop = JAX_MKL_DISPATCH(ThreefryLoops, Run);
    // A word takes about as long to make as this many take to copy.
    constexpr int64_t kCost = 8;
    call_.threads.ForBytes(kCost * bits_.bytes()).For(keys * parts, [&](int64_t task, int) {
      const int64_t key = task / parts;
      loop(keys_.as<uint32_t>() + 2 * key, Range::Piece(each, kTaskSize, task % parts),
           bits_.as<uint32_t>() + key * each);
    });
  }

 private:
  const Call& call_;
  const Array &keys_, &bits_;
};

constexpr Target kThreefry = TargetOf<Threefry>("jax_mkl_threefry");
const Registration<kThreefry> registration;

}  // namespace
}  // namespace jax_mkl::random
