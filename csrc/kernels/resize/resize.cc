// The resize target: (x) -> (y), a product with a sparse matrix along each of one or two
// neighbouring axes. Its gradient is the same call with the transposed matrices.
//
// A task takes a tile of the image through both products, so what lies between them stays in cache.
#include <algorithm>

#include "gemm/pack.h"
#include "kernels/resize/loops.h"
#include "kernels/resize/tiles.h"
#include "runtime/errors.h"
#include "runtime/machine.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::resize {
namespace {

Problem Parse(const Call& call) {
  call.RequireCounts(1, 1);
  const Array &x = call.Operand(0), &y = call.Result(0);
  // A resize of more axes is several calls, with float32 between them.
  Require(IsFloat(x.dtype) && IsFloat(y.dtype) &&
              (x.dtype == y.dtype || x.dtype == DType::kF32 || y.dtype == DType::kF32),
          "expected float32, bfloat16 or float16, and at most one half type, got ", x, " and ", y);
  const int64_t rank = call.Int("spatial_rank", 1, 2);
  const int64_t inner = call.Int("channel_axes", 0, INT32_MAX), outer = x.rank() - rank - inner;
  Require(outer >= 0 && x.rank() == y.rank() &&
              std::ranges::equal(x.dims.first(outer), y.dims.first(outer)) &&
              std::ranges::equal(x.dims.last(inner), y.dims.last(inner)),
          "the operand and the result may differ only in ", rank, " axes before their last ", inner,
          ", got ", x, " and ", y);
  Dims counts = call.Ints("counts"), indices = call.Ints("indices");
  auto weights = call.Floats("weights", std::ssize(indices));
  const auto next = [&](int64_t axis) {
    return Matrix(x.dims[axis], y.dims[axis], counts, indices, weights);
  };
  Problem problem{Product(x.dims.first(outer)), Product(x.dims.last(inner)), {}, {}};
  if (rank == 2 || problem.channels >= ThisMachine().lanes()) problem.rows = next(outer);
  if (rank == 2 || problem.channels < ThisMachine().lanes()) {
    problem.columns = next(outer + rank - 1);
  }
  Require(counts.empty() && indices.empty(),
          "attributes counts and indices are longer than the result needs");
  return problem;
}

class Resize {
 public:
  explicit Resize(Call& call)
      : problem_(Parse(call)),
        x_(call.Operand(0)),
        y_(call.Result(0)),
        threads_(call.threads.ForBytes(2 * (x_.bytes() + y_.bytes()))),
        order_(CheapestOrder(problem_)) {}

  std::string Name() const { return LoopsName(); }

  void Run() const {
    if (y_.size() == 0) return;
    if (x_.size() == 0) return void(std::fill_n(y_.as<char>(), y_.bytes(), 0));
    const Tiles tiles = PlanTiles(problem_, order_, ThisMachine(), threads_.count());
    const bool holds_inputs = order_ == Order::kColumnsFirst;
    const int64_t channels = problem_.channels;
    const int64_t inputs = Longest(tiles.columns, &Block::inputs) * channels;
    const int64_t outputs = Longest(tiles.columns, &Block::outputs) * channels;
    const int64_t height =
        tiles.images.length * Longest(tiles.rows, holds_inputs ? &Block::inputs : &Block::outputs);
    const bool has_middle = holds_inputs || order_ == Order::kRowsFirst;
    const int64_t pitch = gemm::SkewedStride(holds_inputs ? outputs : inputs);
    const int64_t middle = has_middle ? height * pitch : 0;
    const bool is_narrow = problem_.IsNarrow(ThisMachine());
    const int64_t floats = middle + (is_narrow ? kRowsAtOnce * (inputs + outputs) : 0);
    const Scratch scratch(floats * sizeof(float) + height * sizeof(int64_t), threads_.count());
    const bool streams = WorthStreaming(y_.data, y_.bytes());

    threads_.For(tiles.count(), [&](int64_t task, int worker) {
      const int64_t across = std::ssize(tiles.columns), down = std::ssize(tiles.rows);
      float* memory = scratch.get<float>(worker);
      RunTile(tiles.images[task / across / down], tiles.rows[task / across % down],
              tiles.columns[task % across],
              {Lines::Of(memory, pitch), memory + middle,
               reinterpret_cast<int64_t*>(memory + floats), streams});
    });
  }

 private:
  struct Workspace {
    Lines middle;
    float* interleaved;
    int64_t* row_numbers;
    bool streams;
  };

  void RunTile(Range images, const Block& rows, const Block& columns, const Workspace& work) const {
    const auto sum_lines = JAX_MKL_DISPATCH(Loops, SumLines);
    const Matrix& matrix = problem_.rows;
    const int64_t channels = problem_.channels, pixel = problem_.columns ? channels : 1;
    const int64_t in_width = problem_.columns ? problem_.columns->inputs() * channels : channels;
    const int64_t out_width = problem_.columns ? problem_.columns->outputs() * channels : channels;
    const int64_t in_length = columns.inputs.size() * pixel;
    const int64_t out_length = columns.outputs.size() * pixel;
    const Lines x = Lines{x_.dtype, x_.as<std::byte>(), in_width}.From(
        images.begin * matrix.inputs() + rows.inputs.begin, columns.inputs.begin * pixel);
    const Lines y = Lines{y_.dtype, y_.as<std::byte>(), out_width}.From(
        images.begin * matrix.outputs() + rows.outputs.begin, columns.outputs.begin * pixel);

    // A tile of several images has all of their output rows, so those follow one another.
    const auto sum_pixels = [&](const Lines& from, const Lines& to, int64_t height,
                                const auto& row_number, bool streams) {
      int64_t* numbers = work.row_numbers;
      for (int64_t image = 0; image < images.size(); ++image) {
        for (int64_t row = 0; row < height; ++row) *numbers++ = row_number(image, row);
      }
      JAX_MKL_DISPATCH(Loops, SumPixels)(*problem_.columns, columns, from,
                                         {work.row_numbers, numbers}, to, channels,
                                         work.interleaved, streams);
    };
    const auto sum_rows = [&](const Lines& from, int64_t from_height, const Lines& to,
                              int64_t length, bool streams) {
      for (int64_t image = 0; image < images.size(); ++image) {
        sum_lines(matrix, rows, from.From(image * from_height),
                  to.From(image * rows.outputs.size()), length, streams);
      }
    };
    const int64_t in_height = rows.inputs.size(), out_height = rows.outputs.size();
    switch (order_) {
      case Order::kRowsAlone:
        return sum_rows(x, matrix.inputs(), y, out_length, work.streams);
      case Order::kRowsFirst:
        sum_rows(x, matrix.inputs(), work.middle, in_length, false);
        return sum_pixels(
            work.middle, y, out_height,
            [&](int64_t image, int64_t row) { return image * out_height + row; }, work.streams);
      case Order::kColumnsFirst:
        sum_pixels(
            x, work.middle, in_height,
            [&](int64_t image, int64_t row) { return image * matrix.inputs() + row; }, false);
        return sum_rows(work.middle, in_height, y, out_length, work.streams);
      case Order::kColumnsOfSelectedRows:
        return sum_pixels(
            x, y, out_height,
            [&](int64_t image, int64_t row) {
              const int64_t selected = matrix.taps()[rows.outputs.begin + row].input;
              return image * matrix.inputs() + selected - rows.inputs.begin;
            },
            work.streams);
    }
  }

  const Problem problem_;
  const Array &x_, &y_;
  const Threads threads_;
  const Order order_;
};

constexpr Target kResize = TargetOf<Resize>("jax_mkl_resize");
const Registration<kResize> registration;

}  // namespace
}  // namespace jax_mkl::resize
