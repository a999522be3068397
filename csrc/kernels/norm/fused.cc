#include "kernels/norm/fused.h"

#include "runtime/machine.h"

namespace jax_mkl::norm {
namespace {

// A tally waits for this many pixels, which repay setting up its columns.
constexpr int64_t kFewestPixels = 48;

// Calls body(tile, its first channel) over a rectangle. The kernel does the prefetching.
template <class Body>
void ForRectangle(const ChannelShape& shape, Range pixels, Range channels, const Body& body) {
  if (channels.size() <= 0) return;
  alignas(kCacheLineBytes) float columns[kColumnArrays * kMostColumns];
  for (int64_t row = pixels.begin, rows; row < pixels.end; row += rows) {
    const int64_t problem = row / shape.rows;
    rows = std::min({pixels.end - row, (problem + 1) * shape.rows - row, kMostLines});
    for (const Range some : Pieces(channels, kMostColumns, kMostLanes)) {
      Tile tile{};
      tile.offset = row * shape.channels + some.begin;
      tile.coefficient = problem * shape.channels + some.begin;
      tile.row = row;
      tile.rows = rows;
      tile.channels = some.size();
      tile.inner = tile.fold = 1;
      tile.columns = columns;
      body(tile, some.begin);
    }
  }
}

void FetchRectangle(const ChannelArrays& arrays, std::initializer_list<const void*> read,
                    Range pixels, Range channels, gemm::Lookahead& lookahead) {
  constexpr int64_t kSize = sizeof(float);
  const int64_t stride = arrays.shape.channels * kSize;
  const int64_t count =
      std::min(pixels.end, arrays.shape.problems * arrays.shape.rows) - pixels.begin;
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
  ForRectangle(pass.arrays.shape, pixels, channels,
               [&](const Tile& tile, int64_t) { pass.Sweep(tile); });
}

void Prologue::Fetch(Range pixels, Range channels, gemm::Lookahead& lookahead) const {
  const ChannelArrays& arrays = pass_.arrays;
  FetchRectangle(arrays, {arrays.x, arrays.dy, arrays.residual}, pixels, channels, lookahead);
}

void Tally::Part::Begin(const Pass& pass, int64_t first, Range channels) {
  pass_ = &pass;
  channels_ = channels;
  waiting_ = {first, first};
}

void Tally::Part::Fetch(Range pixels, gemm::Lookahead& lookahead) const {
  const ChannelArrays& arrays = pass_->arrays;
  if (pass_->kind == Pass::Kind::kMoments) return;
  FetchRectangle(arrays, {arrays.x, arrays.y, arrays.residual}, pixels, channels_, lookahead);
}

void Tally::Part::Reach(int64_t pixel) {
  waiting_.end = pixel;
  if (waiting_.size() >= kFewestPixels) End();
}

void Tally::Part::End() {
  const ChannelShape& shape = pass_->arrays.shape;
  ForRectangle(shape, waiting_, channels_, [&](Tile& tile, int64_t channel) {
    if (sums_.empty() || sums_.back().pixels.begin / shape.rows != tile.row / shape.rows) {
      const std::vector<double> zeros(channels_.size());
      sums_.push_back({{tile.row, tile.row}, zeros, zeros, std::vector<float>(zeros.size())});
    }
    Sums& sums = sums_.back();
    const int64_t index = channel - channels_.begin;
    sums.pixels.end = tile.row + tile.rows;
    tile.origin = sums.pixels.begin * shape.channels + channel;
    tile.sums[0] = &sums.first[index];
    tile.sums[1] = &sums.second[index];
    pass_->Sweep(tile, &sums.origins[index]);
  });
  waiting_.begin = waiting_.end;
}

void Tally::Finish() const {
  const ChannelShape& shape = pass_.arrays.shape;
  std::vector<double> first(shape.problems * shape.channels), second(first.size());
  float* const origins = pass_.totals[0];
  for (const Part& part : parts_) {
    for (const Part::Sums& sums : part.sums_) {
      const int64_t begin = sums.pixels.begin / shape.rows * shape.channels + part.channels_.begin;
      // A channel's first pixels give the origin of them all.
      if (sums.pixels.begin % shape.rows == 0) std::ranges::copy(sums.origins, origins + begin);
      for (int64_t i = 0, at = begin; i < part.channels_.size(); ++i, ++at) {
        if (pass_.kind == Pass::Kind::kMoments) {
          AddMoments(sums.pixels.size(), double{sums.origins[i]} - origins[at], sums.first[i],
                     sums.second[i], first[at], second[at]);
        } else {
          first[at] += sums.first[i];
          second[at] += sums.second[i];
        }
      }
    }
  }
  for (int64_t i = 0; i < std::ssize(first); ++i) pass_.Finish(i, first[i], second[i]);
}

}  // namespace jax_mkl::norm
