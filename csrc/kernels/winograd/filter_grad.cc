// The filter's gradient. A task sums one part of the tiles, set by set, into a chunk of terms by a
// block of channels, and transforms the sums back once.
#include <algorithm>
#include <numeric>

#include "kernels/winograd/product.h"
#include "kernels/winograd/transforms.h"

namespace jax_mkl::winograd {
namespace {

// Square sums of this side fit the second-level cache, with a set of tiles. Where there are the
// channels for it, twice both is faster even so, since the factors are transformed less often.
constexpr int64_t kSide = 64, kSetTiles = 32;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kAddedAtOnce = 4096;

class FilterGrad final : public conv::Kernel {
 public:
  FilterGrad(const Problem& problem, int threads)
      : tiling_(problem), filter_size_(problem.filter_size()) {
    const int64_t tiles = tiling_.count(), channels = tiling_.tiled.channels;
    const int64_t large_tasks = CeilDiv(tiling_.terms(), 2 * kSide) * CeilDiv(channels, 2 * kSide) *
                                CeilDiv(tiles, 2 * kSetTiles);
    const int64_t side = large_tasks >= threads ? 2 * kSide : kSide;
    chunks_ = {tiling_.terms(), side, kLine};
    blocks_ = {channels, kSide, kLine};
    shares_patches_ = blocks_.count > 1 && sums_count() >= threads &&
                      kPoints * tiles * tiling_.terms() <= kMostSharedFloats;
    if (!shares_patches_) blocks_ = {channels, side, kLine};
    const bool overflows = chunks_.length * blocks_.length > kSide * kSide;
    const int64_t most_tiles = overflows ? 2 * kSetTiles : kSetTiles;
    const int64_t for_threads = std::min(threads / std::gcd(sums_count(), threads),
                                         CeilDiv(kTasksPerThread * threads, sums_count()));
    parts_ = std::min(for_threads, CeilDiv(tiles, most_tiles));
    sets_ = {tiles, CeilDiv(tiles, RoundUp(CeilDiv(tiles, most_tiles), parts_)), 1};
    parts_ = std::min(parts_, sets_.count);

    patches_layout_ = {sets_.length, chunks_.length};
    dy_layout_ = {sets_.length, blocks_.length};
    sums_layout_ = {chunks_.length, blocks_.length};
    patches_ = ReserveFloats(patches_layout_.size(),
                             shares_patches_ ? chunks_.count * sets_.count : threads);
    dy_ = ReserveFloats(dy_layout_.size(), threads);
    sums_ = ReserveFloats(sums_layout_.size(), threads);
    gradients_ = ReserveFloats(parts_ > 1 ? filter_size_ : 0, parts_);
    totals_ = ReserveFloats(RoundUp(channels, kLine), parts_);
  }

  std::string name() const override { return "winograd_" + LoopsName(); }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    if (shares_patches_) {
      threads.For(chunks_.count * sets_.count, [&](int64_t piece, int) {
        TransformPatches(buffers, piece % sets_.count, piece / sets_.count,
                         patches_.in(scratch, piece));
      });
    }
    threads.For(parts_ * sums_count(),
                [&](int64_t task, int worker) { RunTask(task, buffers, scratch, worker); });
    const auto add_parts = [&](const conv::Region& parts, int64_t size, void* to) {
      threads.ForBytes(parts.bytes * parts_)
          .For(CeilDiv(size, kAddedAtOnce), [&](int64_t piece, int) {
            JAX_MKL_DISPATCH(FilterLoops, AddParts)
            (parts.in(scratch), parts_, parts.stride / 4, Range::Piece(size, kAddedAtOnce, piece),
             tiling_.dtype, to);
          });
    };
    if (parts_ > 1) add_parts(gradients_, filter_size_, buffers.result);
    if (buffers.bias_grad) add_parts(totals_, tiling_.tiled.channels, buffers.bias_grad);
  }

 private:
  int64_t sums_count() const { return chunks_.count * blocks_.count; }

  void TransformPatches(const Buffers& buffers, int64_t set, int64_t chunk, float* to) const {
    JAX_MKL_DISPATCH(ImageLoops, FromPatches)
    (tiling_, buffers.source, sets_[set], chunks_[chunk], patches_layout_.at(to));
  }

  void RunTask(int64_t task, const Buffers& buffers, std::byte* scratch, int worker) const {
    const int64_t part = task / sums_count(), chunk = task % sums_count() / blocks_.count;
    const Range terms = chunks_[chunk], channels = blocks_[task % blocks_.count];
    const Matrices dy = dy_layout_.at(dy_.in(scratch, worker));
    const Matrices sums = sums_layout_.at(sums_.in(scratch, worker));
    float* totals = nullptr;
    if (buffers.bias_grad && chunk == 0) {
      totals = totals_.in(scratch, part) + channels.begin;
      std::fill_n(totals, RoundUp(channels.size(), kLine), 0.0f);
    }

    const Range sets = Range::Part(sets_.count, parts_, part);
    for (int64_t set = sets.begin; set < sets.end; ++set) {
      float* patches = patches_.in(scratch, shares_patches_ ? chunk * sets_.count + set : worker);
      if (!shares_patches_) TransformPatches(buffers, set, chunk, patches);
      JAX_MKL_DISPATCH(ImageLoops, FromTiles)
      (tiling_, buffers.factor, sets_[set], channels, dy, totals);
      JAX_MKL_DISPATCH(ProductLoops, Multiply)
      ({patches_layout_.at(patches), dy, sums, terms.size(), sets_[set].size(), channels.size(),
        true, set > sets.begin, shares_patches_ ? Streamed::kA : Streamed::kNeither});
    }
    JAX_MKL_DISPATCH(FilterLoops, ToFilter)
    (tiling_, sums, terms, channels, parts_ > 1 ? DType::kF32 : tiling_.dtype,
     parts_ > 1 ? gradients_.in(scratch, part) : buffers.result);
  }

  Tiling tiling_;
  int64_t filter_size_;
  Pieces chunks_, blocks_, sets_;
  int64_t parts_;
  // Whether the patches are transformed once for all tasks, or else by each as it goes.
  bool shares_patches_;
  MatricesLayout patches_layout_, dy_layout_, sums_layout_;
  conv::Region patches_, dy_, sums_, gradients_, totals_;
};

}  // namespace

std::unique_ptr<conv::Kernel> PlanFilterGrad(const Problem& problem, int threads) {
  return std::make_unique<FilterGrad>(problem, threads);
}

}  // namespace jax_mkl::winograd
