#include "kernels/norm/pass.h"

#include <algorithm>

#include "kernels/norm/tiling.h"
#include "runtime/memory.h"
#include "runtime/range.h"

namespace jax_mkl::norm {
namespace {

// Sizes cannot be multiplied until empty arrays are out of the way.
int64_t Bytes(const ChannelArrays& arrays) {
  const auto [problems, rows, channels, inner] = arrays.shape;
  if (std::min({problems, rows, channels, inner}) == 0) return 0;
  return problems * rows * channels * inner * SizeOf(arrays.dtype);
}

template <class Body>
void ForTiles(const Threads& threads, const Tiling& tiling, const Body& body) {
  const Scratch columns(kColumnArrays * kMostColumns * sizeof(float), threads.count());
  threads.For(tiling.tasks(), [&](int64_t task, int worker) {
    Tile tile = tiling.TileOf(task);
    tile.columns = columns.get<float>(worker);
    body(task, tile);
  });
}

void Map(const Pass& pass, const Threads& all) {
  const ChannelArrays& arrays = pass.arrays;
  if (Bytes(arrays) == 0) return;
  const Threads threads = all.ForBytes(2 * Bytes(arrays));
  ForTiles(threads, Tiling(arrays.shape, threads.count(), arrays.addend_skew == 0),
           [&](int64_t, const Tile& tile) { pass.Sweep(tile); });
}

void Reduce(const Pass& pass, const Threads& all) {
  const ChannelArrays& arrays = pass.arrays;
  const int64_t count = arrays.shape.problems * arrays.shape.channels;
  std::fill_n(pass.totals[0], count, 0.0f);
  if (Bytes(arrays) == 0) {
    for (int64_t index = 0; index < count; ++index) pass.Finish(index, 0.0, 0.0);
    return;
  }
  const Threads threads = all.ForBytes(Bytes(arrays));
  const Tiling tiling(arrays.shape, threads.count());
  const int64_t chunks = tiling.chunks(), chunk_bytes = 2 * count * sizeof(double);
  const Scratch partial(chunk_bytes, chunks);
  ForTiles(threads, tiling, [&](int64_t task, Tile tile) {
    const int64_t chunk = tiling.ChunkOf(task);
    for (int sum = 0; sum < 2; ++sum) {
      tile.sums[sum] = partial.get<double>(chunk) + sum * count + tile.coefficient;
      std::fill_n(tile.sums[sum], tile.channels, 0.0);
    }
    pass.Sweep(tile, chunk ? nullptr : pass.totals[0] + tile.coefficient);
  });
  constexpr int64_t kBlock = 64;
  threads.ForBytes(chunks * chunk_bytes).For(CeilDiv(count, kBlock), [&](int64_t block, int) {
    const auto [begin, end] = Range::Piece(count, kBlock, block);
    double* totals = partial.get<double>();
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      const double* sums = partial.get<double>(chunk);
      for (int64_t i = begin; i < end; ++i) totals[i] += sums[i];
      for (int64_t i = count + begin; i < count + end; ++i) totals[i] += sums[i];
    }
    for (int64_t i = begin; i < end; ++i) pass.Finish(i, totals[i], totals[count + i]);
  });
}

}  // namespace

void Pass::Run(const Threads& threads) const { (sums() ? Reduce : Map)(*this, threads); }

void Pass::Sweep(const Tile& tile, float* origins) const {
  if (kind == Kind::kMoments) JAX_MKL_DISPATCH(ChannelLoops, Moments)(arrays, tile, origins);
  if (kind == Kind::kAffine) JAX_MKL_DISPATCH(ChannelLoops, Affine)(arrays, tile);
  if (kind == Kind::kGradSums) JAX_MKL_DISPATCH(ChannelLoops, GradSums)(arrays, tile);
  if (kind == Kind::kInputGrad) JAX_MKL_DISPATCH(ChannelLoops, InputGrad)(arrays, tile);
}

void Pass::Finish(int64_t index, double first, double second) const {
  if (kind == Kind::kMoments) {
    // With no elements, 0 * infinity gives NaN.
    const double share = 1 / (static_cast<double>(arrays.shape.rows) * arrays.shape.inner);
    const double distance = first * share, spread = second * share - distance * distance;
    first = totals[0][index] + distance;
    second = spread < 0 ? 0 : spread;
  }
  totals[0][index] = static_cast<float>(first);
  totals[1][index] = static_cast<float>(second);
}

}  // namespace jax_mkl::norm
