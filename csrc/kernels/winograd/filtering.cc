// The forward direction and the input's gradient. A task sums a set of tiles for a block of
// channels, chunk by chunk of the terms. The smaller factor is transformed beforehand for all tasks
// to stream, and the larger one by each task as it goes, so that it never leaves the cache.
#include <algorithm>
#include <numeric>

#include "kernels/winograd/product.h"
#include "kernels/winograd/transforms.h"

namespace jax_mkl::winograd {
namespace {

constexpr int64_t kBlockChannels = 64;

class Filtering : public conv::Kernel {
 public:
  std::string name() const override { return "winograd_" + LoopsName(); }

 protected:
  // There are about as many sets as `most_tiles` needs, but a multiple of `set_multiple`.
  Filtering(const Problem& problem, int threads, int64_t most_terms, int64_t most_tiles,
            int64_t set_multiple)
      : problem_(problem),
        tiling_(problem),
        chunks_(tiling_.terms(), most_terms, kLine),
        blocks_(tiling_.tiled.channels, kBlockChannels, kLine),
        sets_(tiling_.count(),
              CeilDiv(tiling_.count(), RoundUp(CeilDiv(tiling_.count(), most_tiles), set_multiple)),
              1),
        patches_layout_(sets_.length, chunks_.length),
        filter_layout_(chunks_.length, blocks_.length),
        sums_layout_(sets_.length, blocks_.length),
        sums_(ReserveFloats(sums_layout_.size(), threads)) {}

  void TransformPatches(const Buffers& buffers, int64_t set, int64_t chunk, float* to) const {
    JAX_MKL_DISPATCH(ImageLoops, FromPatches)
    (tiling_, buffers.source, sets_[set], chunks_[chunk], patches_layout_.at(to));
  }

  void TransformFilter(const Buffers& buffers, int64_t block, int64_t chunk, float* to) const {
    JAX_MKL_DISPATCH(FilterLoops, FromFilter)
    (tiling_, buffers.factor, chunks_[chunk], blocks_[block], filter_layout_.at(to));
  }

  struct Step {
    int64_t set, block, chunk;
    float *patches, *filter, *sums;
  };

  // The last chunk also writes the result.
  void Multiply(const Buffers& buffers, const Step& step, Streamed streamed) const {
    const Range tiles = sets_[step.set], channels = blocks_[step.block];
    const Matrices sums = sums_layout_.at(step.sums);
    JAX_MKL_DISPATCH(ProductLoops, Multiply)
    ({patches_layout_.at(step.patches), filter_layout_.at(step.filter), sums, tiles.size(),
      chunks_[step.chunk].size(), channels.size(), false, step.chunk > 0, streamed});
    if (step.chunk + 1 < chunks_.count) return;
    JAX_MKL_DISPATCH(ImageLoops, ToTiles)(tiling_, sums, tiles, channels, problem_, buffers);
  }

  Problem problem_;
  Tiling tiling_;
  Pieces chunks_, blocks_, sets_;
  MatricesLayout patches_layout_, filter_layout_, sums_layout_;
  conv::Region sums_, patches_, filter_;
};

// A task takes all blocks of its set. There is one chunk or one block, so that it transforms each
// patch once.
class SharedFilter final : public Filtering {
 public:
  static bool Suits(const Tiling& tiling, int threads) {
    const int64_t terms = tiling.terms(), channels = RoundUp(tiling.tiled.channels, kLine);
    const bool has_tasks = tiling.count() >= 2 * kRegisterRows * threads;
    return (channels <= kBlockChannels || (terms <= kMostChannels && has_tasks)) &&
           kPoints * terms * channels <= kMostSharedFloats && tiling.count() >= channels;
  }

  SharedFilter(const Problem& problem, int threads)
      : Filtering(problem, threads, kMostChannels, kSetTiles, threads) {
    patches_ = ReserveFloats(patches_layout_.size(), threads);
    filter_ = ReserveFloats(filter_layout_.size(), blocks_.count * chunks_.count);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    const int64_t pieces = blocks_.count * chunks_.count;
    threads.For(pieces, [&](int64_t piece, int) {
      TransformFilter(buffers, piece / chunks_.count, piece % chunks_.count,
                      filter_.in(scratch, piece));
    });
    threads.For(sets_.count, [&](int64_t set, int worker) {
      float *patches = patches_.in(scratch, worker), *sums = sums_.in(scratch, worker);
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int64_t block = piece / chunks_.count, chunk = piece % chunks_.count;
        if (block == 0) TransformPatches(buffers, set, chunk, patches);
        Multiply(buffers, {set, block, chunk, patches, filter_.in(scratch, piece), sums},
                 Streamed::kB);
      }
    });
  }

 private:
  // Fewer would wait for the filter, and more would overflow the second-level cache.
  static constexpr int64_t kSetTiles = 5 * kRegisterRows;
};

// The sets are taken in rounds, which bounds the memory of their patches.
class SharedPatches final : public Filtering {
 public:
  SharedPatches(const Problem& problem, const Tiling& tiling, int threads)
      : Filtering(problem, threads, kChunkTerms, MostTiles(tiling, threads),
                  threads / std::gcd(Blocks(tiling), threads)) {
    const int64_t fitting = kMostSharedFloats / (chunks_.count * patches_layout_.size());
    const int64_t for_threads = CeilDiv(threads, blocks_.count);
    rounds_ = {sets_.count, std::max(fitting, for_threads), std::min(for_threads, sets_.count)};
    patches_ = ReserveFloats(patches_layout_.size(), rounds_.length * chunks_.count);
    filter_ = ReserveFloats(filter_layout_.size(), threads);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    for (int64_t round = 0; round < rounds_.count; ++round) {
      const Range sets = rounds_[round];
      threads.For(sets.size() * chunks_.count, [&](int64_t piece, int) {
        TransformPatches(buffers, sets.begin + piece / chunks_.count, piece % chunks_.count,
                         patches_.in(scratch, piece));
      });
      threads.For(sets.size() * blocks_.count, [&](int64_t task, int worker) {
        const int64_t set = task / blocks_.count, block = task % blocks_.count;
        float *filter = filter_.in(scratch, worker), *sums = sums_.in(scratch, worker);
        for (int64_t chunk = 0; chunk < chunks_.count; ++chunk) {
          float* patches = patches_.in(scratch, set * chunks_.count + chunk);
          TransformFilter(buffers, block, chunk, filter);
          Multiply(buffers, {sets.begin + set, block, chunk, patches, filter, sums}, Streamed::kA);
        }
      });
    }
  }

 private:
  static constexpr int64_t kChunkTerms = 64;

  static int64_t Blocks(const Tiling& tiling) {
    return CeilDiv(tiling.tiled.channels, kBlockChannels);
  }

  // Each set transforms the whole filter, so sets are large if a round of them fits.
  static int64_t MostTiles(const Tiling& tiling, int threads) {
    const int64_t floats = kPoints * tiling.terms() * CeilDiv(threads, Blocks(tiling));
    return std::clamp(kMostSharedFloats / floats, 4 * kRegisterRows, 22 * kRegisterRows);
  }

  Pieces rounds_;
};

}  // namespace

std::unique_ptr<conv::Kernel> PlanFiltering(const Problem& problem, int threads) {
  const Tiling tiling(problem);
  if (SharedFilter::Suits(tiling, threads)) {
    return std::make_unique<SharedFilter>(problem, threads);
  }
  return std::make_unique<SharedPatches>(problem, tiling, threads);
}

}  // namespace jax_mkl::winograd
