#include "kernels/norm/fused.h"

#include "runtime/machine.h"

namespace jax_mkl::norm {
namespace {

// A tally waits for this many pixels, which repay setting up its columns.
constexpr int64_t kFewestPixels = 48;

// Calls body(tile) over a rectangle. Whoever owns the cache does the prefetching.
template <class Body>
void ForRectangle(const ChannelArrays& arrays, Range pixels, Range channels, const Body& body) {
  if (pixels.size() <= 0 || channels.size() <= 0) return;
  alignas(kCacheLineBytes) float columns[kColumnArrays * kMostColumns];
  for (const Range rows : Pieces(pixels, kMostLines, kLinesTogether)) {
    for (const Range some : Pieces(channels, kMostColumns, kMostLanes)) {
      Tile tile{};
      tile.offset = rows.begin * arrays.shape.channels + some.begin;
      tile.coefficient = some.begin;
      tile.row = rows.begin;
      tile.rows = rows.size();
      tile.channels = some.size();
      tile.inner = tile.fold = 1;
      tile.columns = columns;
      body(tile);
    }
  }
}

void FetchRectangle(const ChannelArrays& arrays, std::initializer_list<const void*> read,
                    Range pixels, Range channels, gemm::Lookahead& lookahead) {
  constexpr int64_t kSize = sizeof(float);
  const int64_t stride = arrays.shape.channels * kSize;
  const int64_t count = std::min(pixels.end, arrays.shape.rows) - pixels.begin;
  for (const void* array : read) {
    if (!array || count <= 0) continue;
    lookahead.Add(array, pixels.begin * stride + channels.begin * kSize, channels.size() * kSize,
                  count, stride);
  }
}

}  // namespace

int Prologue::Cycles(const Pass& pass) {
  if (!pass) return 0;
  return pass.kind == Pass::Kind::kInputGrad ? 5 : pass.arrays.activation.is_clamp() ? 3 : 16;
}

void Prologue::Run(Range pixels, Range channels, float* to, int64_t stride) const {
  Pass pass = pass_;
  pass.arrays.out_skew = stride - pass.arrays.shape.channels;
  // As a number, since the place of the first pixel lies outside the memory.
  const int64_t before = (pixels.begin * stride + channels.begin) * sizeof(float);
  pass.arrays.out = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(to) - before);
  ForRectangle(pass.arrays, pixels, channels, [&](const Tile& tile) { pass.Sweep(tile); });
}

void Prologue::Fetch(Range pixels, Range channels, gemm::Lookahead& lookahead) const {
  const ChannelArrays& arrays = pass_.arrays;
  FetchRectangle(arrays, {arrays.x, arrays.dy, arrays.residual}, pixels, channels, lookahead);
}

void Tally::Part::Begin(const Pass& pass, int64_t first, Range channels) {
  pass_ = &pass;
  channels_ = channels;
  summed_ = {first, first};
  reached_ = first;
  sums_.assign(2 * channels.size(), 0.0);
  origins_.assign(channels.size(), 0.0f);
}

void Tally::Part::Fetch(Range pixels, gemm::Lookahead& lookahead) const {
  const ChannelArrays& arrays = pass_->arrays;
  if (pass_->kind == Pass::Kind::kMoments) return;
  FetchRectangle(arrays, {arrays.x, arrays.y, arrays.residual}, pixels, channels_, lookahead);
}

void Tally::Part::Reach(int64_t pixel) {
  reached_ = pixel;
  if (reached_ - summed_.end >= kFewestPixels) End();
}

void Tally::Part::End() {
  ForRectangle(pass_->arrays, {summed_.end, reached_}, channels_, [&](Tile& tile) {
    const int64_t first = tile.coefficient - channels_.begin;
    tile.origin = summed_.begin * pass_->arrays.shape.channels + tile.coefficient;
    tile.sums[0] = &sums_[first];
    tile.sums[1] = &sums_[channels_.size() + first];
    pass_->Sweep(tile, &origins_[first]);
  });
  summed_.end = reached_;
}

void Tally::Finish() const {
  const int64_t channels = pass_.arrays.shape.channels;
  std::vector<double> first(channels), second(channels);
  float* const origins = pass_.totals[0];
  for (const Part& part : parts_) {
    const int64_t begin = part.channels_.begin, count = part.channels_.size();
    // A channel's first part gives the origin of them all.
    if (part.summed_.begin == 0) std::ranges::copy(part.origins_, origins + begin);
    for (int64_t i = 0; i < count; ++i) {
      if (pass_.kind == Pass::Kind::kMoments) {
        AddMoments(part.summed_.size(), double{part.origins_[i]} - origins[begin + i],
                   part.sums_[i], part.sums_[count + i], first[begin + i], second[begin + i]);
      } else {
        first[begin + i] += part.sums_[i];
        second[begin + i] += part.sums_[count + i];
      }
    }
  }
  for (int64_t i = 0; i < channels; ++i) pass_.Finish(i, first[i], second[i]);
}

}  // namespace jax_mkl::norm
