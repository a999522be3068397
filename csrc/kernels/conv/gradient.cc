#include "kernels/conv/gradient.h"

#include <numeric>

namespace jax_mkl::conv {
namespace {

// Summing this many pixels makes up for storing a block and adding it to another.
constexpr int64_t kTaskPixels = 2048;

}  // namespace

int64_t GradientKernel::BlockSize(int64_t most, int threads) const {
  constexpr int64_t kSmallest = 16 << 10;
  if (p_.pixels() >= threads * kTaskPixels / 4) return most;
  return std::min(most, std::max(CeilDiv(p_.filter_size(), threads), kSmallest));
}

void GradientKernel::Share(const Blocks& blocks, int64_t length, int lanes, int threads,
                           int most_tasks) {
  blocks_ = blocks;
  const Block largest = blocks[0];
  stride_ = gemm::SkewedStride(largest.Outputs(p_).size());
  size_ = (largest.rows() + 1) * stride_;

  const std::vector<int64_t> weights = blocks.Weights(lanes);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0) * length;
  const double least = 1.0 * weights[0] * kTaskPixels * length / p_.pixels();
  outline_.schedule = {weights, length, threads, std::max(least, total / threads / most_tasks)};
  int64_t count = 0;
  for (const gemm::Schedule::Piece& piece : outline_.schedule.pieces()) {
    slots_.push_back(piece.range.size() == length ? -1 : count++);
    if (slots_.back() < 0) continue;
    if (piece.range.begin == 0) splits_.push_back({piece.block, {slots_.back(), count}});
    splits_.back().slots.end = count;
  }
  partial_ = ReserveFloats(size_, count);
  whole_ = ReserveFloats(size_, count < std::ssize(slots_) ? threads : 0);
  outline_.partial_sum_floats = size_ * count;
  outline_.l2_floats = size_;
}

void GradientKernel::Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const {
  ForPieces(threads, [&](const gemm::Schedule::Piece& piece, int worker) {
    const int64_t slot = slots_[IndexOf(piece)];
    float* sums = slot < 0 ? whole_.in(scratch, worker) : partial_.in(scratch, slot);
    Sum(buffers, blocks_[piece.block], piece.range, sums, scratch, worker);
    if (slot < 0) Write(buffers, blocks_[piece.block], sums);
  });
  const Threads adders = threads.ForBytes(outline_.partial_sum_floats * gemm::kStepBytes);
  const int64_t parts = CeilDiv(adders.count(), std::max<int64_t>(splits_.size(), 1));
  const auto write = [&](int64_t index, int) {
    Write(buffers, blocks_[splits_[index].block], partial_.in(scratch, splits_[index].slots.begin));
  };
  adders.For(splits_.size() * parts, [&](int64_t task, int worker) {
    const auto [block, slots] = splits_[task / parts];
    const Range some = Range::Part((blocks_[block].rows() + 1) * stride_, parts, task % parts);
    for (int64_t slot = slots.begin + 1; slot < slots.end; ++slot) {
      JAX_MKL_DISPATCH(gemm::PackLoops, Add)
      (partial_.in(scratch, slot) + some.begin, some.size(),
       partial_.in(scratch, slots.begin) + some.begin);
    }
    if (parts == 1) write(task, worker);
  });
  if (parts > 1) adders.For(splits_.size(), write);
}

void GradientKernel::Write(const Buffers& buffers, const Block& block, const float* sums) const {
  const auto unpack = JAX_MKL_DISPATCH(gemm::PackLoops, Unpack);
  unpack(sums, stride_, ViewOf(p_, buffers.result, block));
  if (!p_.has_bias || !block.begins()) return;
  const Range channels = block.Outputs(p_);
  unpack(sums + block.rows() * stride_, 0,
         {p_.dtype, buffers.bias_grad, channels.begin, {1, 0}, {channels.size(), 1}});
}

}  // namespace jax_mkl::conv
