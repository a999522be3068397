// The targets behind batch and group norm. The attribute "axes" says how many axes before and after
// the channel axis are reduced over; the axes in front of those hold separate problems.
#include "kernels/norm/channels.h"

#include <algorithm>
#include <cmath>

#include "kernels/norm/checks.h"
#include "kernels/norm/tiling.h"
#include "runtime/memory.h"
#include "runtime/range.h"
#include "runtime/target.h"

namespace jax_mkl::norm {
namespace {

class Pass {
 public:
  Pass(const Call& call, const Array& x) : call_(call), x_(x) {
    const Dims axes = call.Ints("axes", 2, 0, INT32_MAX);
    RequireFloats("x", x, axes[0] + 1 + axes[1]);
    const int64_t channel_axis = x.rank() - 1 - axes[1];
    leading_ = x.dims.first(channel_axis - axes[0]);
    arrays.shape = {Product(leading_), Product(x.dims.subspan(leading_.size(), axes[0])),
                    x.dims[channel_axis], Product(x.dims.last(axes[1]))};
    arrays.dtype = x.dtype;
    arrays.x = x.data;
  }

  ChannelArrays arrays{};

  void* Full(std::string_view name, const Array& array) const { return DataLike(name, array, x_); }
  float* PerChannel(std::string_view name, const Array& array) const {
    return Vectors(name, array, leading_, arrays.shape.channels);
  }

  // The activation, and the operands mean, gain and bias from index `first` on.
  void TakeAffine(int64_t first) {
    arrays.activation = ParseActivation(call_);
    arrays.mean = PerChannel("mean", call_.Operand(first));
    arrays.gain = PerChannel("gain", call_.Operand(first + 1));
    arrays.bias = PerChannel("bias", call_.Operand(first + 2));
  }

  void Map(void (*loop)(const ChannelArrays&, const Tile&)) const {
    if (x_.size() == 0) return;
    const Threads threads = call_.threads.ForBytes(2 * x_.bytes());
    ForTiles(threads, Tiling(arrays.shape, threads.count()),
             [&](int64_t, const Tile& tile) { loop(arrays, tile); });
  }

  // Runs loop(chunk, tile), then finish(index in [problems, channels], the two sums).
  template <class Loop, class Finish>
  void Reduce(const Loop& loop, const Finish& finish) const {
    const int64_t count = call_.Result(0).size();
    if (x_.size() == 0) {
      for (int64_t index = 0; index < count; ++index) finish(index, 0.0, 0.0);
      return;
    }
    const Threads threads = call_.threads.ForBytes(x_.bytes());
    const Tiling tiling(arrays.shape, threads.count());
    const int64_t chunks = tiling.chunks(), chunk_bytes = 2 * count * sizeof(double);
    const Scratch partial(chunk_bytes, chunks);
    ForTiles(threads, tiling, [&](int64_t task, Tile tile) {
      const int64_t chunk = tiling.ChunkOf(task);
      for (int sum = 0; sum < 2; ++sum) {
        tile.sums[sum] = partial.get<double>(chunk) + sum * count + tile.coefficient;
        std::fill_n(tile.sums[sum], tile.channels, 0.0);
      }
      loop(chunk, tile);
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
      for (int64_t i = begin; i < end; ++i) finish(i, totals[i], totals[count + i]);
    });
  }

 private:
  template <class Body>
  static void ForTiles(const Threads& threads, const Tiling& tiling, const Body& body) {
    const Scratch columns(kColumnArrays * kMostColumns * sizeof(float), threads.count());
    threads.For(tiling.tasks(), [&](int64_t task, int worker) {
      Tile tile = tiling.TileOf(task);
      tile.columns = columns.get<float>(worker);
      body(task, tile);
    });
  }

  const Call& call_;
  const Array& x_;
  Dims leading_;
};

// (x) -> (mean, biased variance)
void RunMoments(Call& call) {
  call.RequireCounts(1, 2);
  const Pass pass(call, call.Operand(0));
  float* mean = pass.PerChannel("mean", call.Result(0));
  float* variance = pass.PerChannel("variance", call.Result(1));
  // `mean` holds the origins until the sums are done. With no elements, 0 * infinity gives NaN.
  std::fill_n(mean, call.Result(0).size(), 0.0f);
  const double share = 1 / (static_cast<double>(pass.arrays.shape.rows) * pass.arrays.shape.inner);
  const auto loop = JAX_MKL_DISPATCH(ChannelLoops, Moments);
  pass.Reduce(
      [&](int64_t chunk, const Tile& tile) { loop(pass.arrays, tile, chunk ? nullptr : mean); },
      [=](int64_t index, double sum, double squares) {
        const double distance = sum * share;
        const double spread = squares * share - distance * distance;
        mean[index] = static_cast<float>(mean[index] + distance);
        variance[index] = static_cast<float>(spread < 0 ? 0 : spread);
      });
}

// (x, mean, gain, bias[, residual]) -> (y)
void RunAffine(Call& call) {
  const bool has_residual = call.operands.size() > 4;
  call.RequireCounts(4 + has_residual, 1);
  Pass pass(call, call.Operand(0));
  pass.TakeAffine(1);
  if (has_residual) pass.arrays.residual = pass.Full("residual", call.Operand(4));
  pass.arrays.out = pass.Full("y", call.Result(0));
  pass.Map(JAX_MKL_DISPATCH(ChannelLoops, Affine));
}

// (dy, x, mean, gain, bias[, residual, or y if "from_output"]) -> (sum of g, of g * centred[, g])
void RunGradSums(Call& call) {
  const bool from_output = call.Flag("from_output");
  const bool has_extra = from_output || call.operands.size() > 5;
  const bool keeps_g = call.results.size() > 2;
  call.RequireCounts(5 + has_extra, 2 + keeps_g);
  Pass pass(call, call.Operand(1));
  pass.arrays.dy = pass.Full("dy", call.Operand(0));
  pass.TakeAffine(2);
  if (from_output) {
    Require(pass.arrays.activation.is_clamp(), "from_output needs a clamp for an activation");
    pass.arrays.y = pass.Full("y", call.Operand(5));
  } else if (has_extra) {
    pass.arrays.residual = pass.Full("residual", call.Operand(5));
  }
  float* sums = pass.PerChannel("the sums", call.Result(0));
  float* weighted_sums = pass.PerChannel("the weighted sums", call.Result(1));
  if (keeps_g) pass.arrays.out = pass.Full("g", call.Result(2));
  const auto loop = JAX_MKL_DISPATCH(ChannelLoops, GradSums);
  pass.Reduce([&](int64_t, const Tile& tile) { loop(pass.arrays, tile); },
              [=](int64_t index, double sum, double weighted_sum) {
                sums[index] = static_cast<float>(sum);
                weighted_sums[index] = static_cast<float>(weighted_sum);
              });
}

// (dy, x, mean, gain, bias[, constant, slope]) -> (dx)
void RunInputGrad(Call& call) {
  const bool corrected = call.operands.size() > 5;
  call.RequireCounts(corrected ? 7 : 5, 1);
  Pass pass(call, call.Operand(1));
  pass.arrays.dy = pass.Full("dy", call.Operand(0));
  pass.TakeAffine(2);
  Require(pass.arrays.activation.is_clamp(), "the activation must be a clamp");
  if (corrected) {
    pass.arrays.constant = pass.PerChannel("constant", call.Operand(5));
    pass.arrays.slope = pass.PerChannel("slope", call.Operand(6));
  }
  pass.arrays.out = pass.Full("dx", call.Result(0));
  pass.Map(JAX_MKL_DISPATCH(ChannelLoops, InputGrad));
}

constexpr Target kMoments{"jax_mkl_norm_moments", RunMoments, DescribeLoops};
constexpr Target kAffine{"jax_mkl_norm_affine", RunAffine, DescribeLoops};
constexpr Target kGradSums{"jax_mkl_norm_grad_sums", RunGradSums, DescribeLoops};
constexpr Target kInputGrad{"jax_mkl_norm_input_grad", RunInputGrad, DescribeLoops};
const Registration<kMoments> moments;
const Registration<kAffine> affine;
const Registration<kGradSums> grad_sums;
const Registration<kInputGrad> input_grad;

}  // namespace
}  // namespace jax_mkl::norm
