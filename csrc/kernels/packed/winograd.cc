#include "kernels/packed/winograd.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "runtime/memory.h"

namespace jax_mkl::packed {
namespace {

// A task's transformed inputs must stay in the second-level cache.
constexpr int64_t kMostTiles = 48;
constexpr int64_t kMostInputs = 256;
// The sums of this many tiles are finished at once.
constexpr int64_t kFinishedTiles = 12;
// Keeps a tile's points out of one set of the cache.
constexpr int64_t kSkew = 16;

int64_t TileCount(const Problem& problem) {
  return problem.batch * CeilDiv(problem.axes[1].output, 2) * CeilDiv(problem.axes[2].output, 2);
}

int64_t BlockFloats(const Problem& problem) { return kTilePoints * problem.steps * kBlockOutputs; }

struct Workspace {
  static constexpr int64_t kProductStride = kMostTiles * kPanelOutputs + kSkew;

  alignas(64) float inputs[kTilePoints * (kMostTiles * kMostInputs + kSkew)];
  float products[kTilePoints * kProductStride];
  // The row after the pixels takes those that lie outside the result.
  float sums[(4 * kFinishedTiles + 1) * kPanelOutputs];
  float zeros[kMostInputs];
};

class Task {
 public:
  Task(const Problem& problem, const Operands& operands, const float* weights, Range tiles,
       Workspace& workspace)
      : problem_(problem),
        operands_(operands),
        weights_(weights),
        space_(workspace),
        count_(tiles.size()),
        input_stride_(count_ * problem.steps + kSkew) {
    const int64_t rows = CeilDiv(problem.axes[1].output, 2);
    const int64_t columns = CeilDiv(problem.axes[2].output, 2);
    Corner corner{tiles.begin / columns / rows, tiles.begin / columns % rows * 2,
                  tiles.begin % columns * 2};
    for (int64_t tile = 0; tile < count_; ++tile) {
      corners_[tile] = corner;
      if ((corner.column += 2) == 2 * columns) corner = {corner.image, corner.row + 2, 0};
      if (corner.row == 2 * rows) corner = {corner.image + 1, 0, 0};
    }
    std::iota(slots_, slots_ + count_, 0);
  }

  bool Compute() {
    std::fill_n(space_.zeros, problem_.steps, 0.0f);
    for (int64_t tile = 0; tile < count_; ++tile) TransformInput(tile);
    for (int64_t panel = 0; panel * kPanelOutputs < problem_.outputs; ++panel) {
      const Range channels = Range::Piece(problem_.outputs, kPanelOutputs, panel);
      for (int point = 0; point < kTilePoints; ++point) Multiply(channels, point);
      for (int64_t piece = 0; piece * kFinishedTiles < count_; ++piece) {
        if (!Finish(channels, Range::Piece(count_, kFinishedTiles, piece))) return false;
      }
    }
    return true;
  }

 private:
  struct Corner {
    int64_t image, row, column;  // Of a tile's first pixel in the result.
  };

  int64_t ResultPixel(const Corner& corner) const {
    return corner.image * problem_.y.pixels + corner.row * problem_.axes[2].output + corner.column;
  }

  void TransformInput(int64_t tile) {
    const auto [_, height, width] = problem_.axes;
    const Corner corner = corners_[tile];
    const float* image = reinterpret_cast<const float*>(operands_.x) +
                         corner.image * problem_.x.pixels * problem_.steps;
    const float* pixels[kTilePoints];
    for (int point = 0; point < kTilePoints; ++point) {
      const int64_t h = corner.row + point / 4 - height.padding;
      const int64_t w = corner.column + point % 4 - width.padding;
      const bool inside = 0 <= h && h < height.input && 0 <= w && w < width.input;
      pixels[point] = inside ? image + (h * width.input + w) * problem_.steps : space_.zeros;
    }
    JAX_MKL_DISPATCH(WinogradLoops, TransformInput)
    (pixels, problem_.steps, space_.inputs + tile * problem_.steps, input_stride_);
  }

  // One point's share of some pixels of an array, of which there are `total`.
  static Upcoming Share(const std::byte* array, int64_t channels, Range pixels, int64_t total,
                        int point) {
    const int64_t begin = std::min(pixels.begin, total), size = std::min(pixels.end, total) - begin;
    const int64_t bytes = size * channels * kStepBytes / kTilePoints;
    return {array + begin * channels * kStepBytes + point * bytes, bytes};
  }

  void Multiply(Range channels, int point) {
    const int64_t steps = problem_.steps, blocks = CeilDiv(channels.size(), kBlockOutputs);
    const int64_t block_bytes = BlockFloats(problem_) * kStepBytes,
                  point_bytes = steps * kLineBytes;
    const std::byte* weights = reinterpret_cast<const std::byte*>(weights_) +
                               channels.begin / kBlockOutputs * block_bytes + point * point_bytes;
    const std::byte* sources[kMostTiles];
    for (int64_t tile = 0; tile < count_; ++tile) {
      sources[tile] =
          reinterpret_cast<const std::byte*>(space_.inputs + point * input_stride_ + tile * steps);
    }

    Upcoming upcoming[kPanelBlocks + 3];
    size_t count = 0;
    for (int64_t block = 0; block < blocks && point + 1 < kTilePoints; ++block) {
      upcoming[count++] = {weights + block * block_bytes + point_bytes, point_bytes};
    }
    const int64_t width = problem_.axes[2].output, total = problem_.batch * problem_.y.pixels;
    const Range pixels{ResultPixel(corners_[0]), ResultPixel(corners_[count_ - 1]) + width + 2};
    for (const std::byte* array : {const_cast<const std::byte*>(operands_.y), operands_.residual}) {
      if (!array || channels.begin > 0) continue;
      upcoming[count++] = Share(array, problem_.outputs, pixels, total, point);
    }
    if (channels.end == problem_.outputs && problem_.x.pixels == problem_.y.pixels) {
      const Range next{pixels.end, pixels.end + pixels.size()};
      upcoming[count++] = Share(operands_.x, steps, next, total, point);
    }

    auto* products =
        reinterpret_cast<std::byte*>(space_.products + point * Workspace::kProductStride);
    const ChunkProduct product{sources,  slots_,  count_,           {&steps, 1},
                               steps,    weights, blocks,           block_bytes,
                               products, false,   {upcoming, count}};
    JAX_MKL_DISPATCH(Loops, Multiply)(Arithmetic::kFloat, product);
  }

  bool Finish(Range channels, Range tiles) {
    const auto [_, height, width] = problem_.axes;
    int64_t offsets[4 * kFinishedTiles];
    size_t count = 0;
    bool finite = true;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      float* pixels[4];
      for (int pixel = 0; pixel < 4; ++pixel) {
        const Corner corner = corners_[tile];
        const Corner at{corner.image, corner.row + pixel / 2, corner.column + pixel % 2};
        const bool inside = at.row < height.output && at.column < width.output;
        pixels[pixel] = space_.sums + (inside ? count : 4 * kFinishedTiles) * kPanelOutputs;
        if (inside) offsets[count++] = ResultPixel(at) * problem_.outputs;
      }
      finite &= JAX_MKL_DISPATCH(WinogradLoops, TransformSums)(
          space_.products + tile * kPanelOutputs, Workspace::kProductStride, channels.size(),
          pixels);
    }
    const PanelSums panel{
        reinterpret_cast<const std::byte*>(space_.sums), nullptr, {offsets, count}, channels};
    JAX_MKL_DISPATCH(Loops, Finish)(problem_, operands_, panel);
    return finite;
  }

  const Problem& problem_;
  const Operands& operands_;
  const float* weights_;
  Workspace& space_;
  int64_t count_, input_stride_;
  Corner corners_[kMostTiles];
  int slots_[kMostTiles];
};

}  // namespace

bool SuitsWinograd(const Problem& problem, int threads) {
  const auto fits = [](const Axis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  if (problem.quantized || problem.blocked || !problem.has_products || problem.groups > 1 ||
      !problem.axes[0].trivial() || !fits(problem.axes[1]) || !fits(problem.axes[2])) {
    return false;
  }
  // Channels repay the transforms of the pixels, and tiles that of the weights.
  const int64_t tiles = TileCount(problem);
  return problem.steps % kBlockOutputs == 0 && 48 <= problem.steps &&
         problem.steps <= kMostInputs && 48 <= problem.outputs &&
         problem.outputs <= 4 * kMostInputs &&
         tiles >= std::max<int64_t>(3 * kMostTiles, 12 * threads) &&
         3 * tiles <= problem.batch * problem.y.pixels;
}

bool RunWinograd(const Problem& problem, const Operands& operands, const Threads& threads) {
  const Scratch weights(problem.blocks() * BlockFloats(problem) * kStepBytes);
  threads.ForBytes(problem.blocks() * problem.block_bytes())
      .For(problem.blocks(), [&](int64_t block, int) {
        JAX_MKL_DISPATCH(WinogradLoops, TransformWeights)
        (reinterpret_cast<const float*>(operands.w + block * problem.block_bytes()), problem.steps,
         weights.get<float>() + block * BlockFloats(problem));
      });

  const Scratch workspaces(sizeof(Workspace), threads.count());
  const int64_t tiles = TileCount(problem);
  const int64_t tasks = RoundUp(CeilDiv(tiles, kMostTiles), threads.count());
  std::atomic<bool> finite = true;
  threads.For(tasks, [&](int64_t task, int worker) {
    if (finite && !Task(problem, operands, weights.get<float>(), Range::Part(tiles, tasks, task),
                        *workspaces.get<Workspace>(worker))
                       .Compute()) {
      finite = false;
    }
  });
  return finite;
}

}  // namespace jax_mkl::packed
