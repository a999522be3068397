#include "kernels/packed/task.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/machine.h"

namespace jax_mkl::packed {
namespace {

// Waking a thread takes about as long as this many steps of one block.
constexpr double kStepsPerThread = 128 << 10;
// Weights beyond this do not stay in the second-level cache from one task to the next.
constexpr int64_t kCachedWeightBytes = 640 << 10;

Arithmetic ArithmeticOf(const Problem& problem) {
  if (!problem.quantized) return Arithmetic::kFloat;
  return ThisMachine().vnni ? Arithmetic::kBytesWithVnni : Arithmetic::kBytes;
}

// Worth it for long runs in small images, where some twentieth of all taps are padding.
bool SkipsPadding(const Problem& problem) {
  double share = 0;
  for (const Axis& axis : problem.axes) {
    const double padding =
        std::max<int64_t>(axis.padding, 0) + std::max<int64_t>(axis.high_padding(), 0);
    share += padding / axis.output / axis.taps;
  }
  return !problem.blocked && problem.steps >= 64 && share >= 0.04;
}

void AddRun(Plan& plan, const Run& run, int64_t steps) {
  if (plan.chunks.empty()) plan.chunks.push_back({});
  const Chunk last = plan.chunks.back();
  if (last.runs.size() == (plan.skips_padding ? 1 : kChunkRuns) ||
      last.steps.size() + steps > kChunkSteps) {
    plan.chunks.push_back({{last.runs.end, last.runs.end}, {last.steps.end, last.steps.end}});
  }
  plan.runs.push_back(run);
  plan.run_steps.push_back(steps);
  plan.chunks.back().runs.end += 1;
  plan.chunks.back().steps.end += steps;
}

void AddRuns(Plan& plan) {
  const Problem& problem = plan.problem;
  const auto [depth, height, width] = problem.axes;
  // Taps with few channels are too short to be worth a loop each.
  const bool joins = problem.x.block == problem.steps && width.dilation == 1 && problem.steps < 32;
  const int64_t joined = joins ? kChunkSteps / problem.steps : 1;
  const int64_t piece = problem.blocked
                            ? problem.x.block
                            : CeilDiv(problem.steps, CeilDiv(problem.steps, kChunkSteps));
  for (int64_t row = 0; row < depth.taps * height.taps; ++row) {
    for (int64_t tap = 0; tap < width.taps; tap += joined) {
      const std::array position{row / height.taps * depth.dilation,
                                row % height.taps * height.dilation, tap * width.dilation};
      const int64_t taps = std::min(joined, width.taps - tap);
      for (int64_t step = 0; step < problem.steps; step += piece) {
        AddRun(plan, {position, taps, problem.x.Offset(step)},
               taps * std::min(piece, problem.steps - step));
      }
    }
  }
}

class Task {
 public:
  Task(const Plan& plan, const Operands& operands, int64_t task, Workspace& workspace)
      : plan_(plan), problem_(plan.problem), operands_(operands), space_(workspace) {
    const int64_t panel = plan.keeps_weights ? task / plan.pixel_parts : task % plan.panels;
    const int64_t part = plan.keeps_weights ? task % plan.pixel_parts : task / plan.panels;
    const int64_t per_group = plan.panels / problem_.groups, group = panel / per_group;
    const Range outputs = Range::Piece(problem_.outputs, kPanelOutputs, panel % per_group);
    channels_ = {group * problem_.outputs + outputs.begin, group * problem_.outputs + outputs.end};
    first_block_ = group * problem_.blocks() + outputs.begin / kBlockOutputs;
    group_offset_ = problem_.x.Offset(group * problem_.steps);
    FindStretches(Range::Part(problem_.batch * problem_.y.pixels, plan.pixel_parts, part));
  }

  void Compute() {
    std::memset(space_.zeros, operands_.x_zero, sizeof(space_.zeros));
    const int64_t rows = pixels_ + (operands_.x_zero != 0), row_bytes = kPanelBlocks * kLineBytes;
    std::iota(space_.all_slots, space_.all_slots + rows, 0);
    if (plan_.chunks.empty() || drops()) std::memset(space_.sums, 0, rows * row_bytes);
    for (const Chunk& chunk : plan_.chunks) Multiply(chunk, rows);
    const PanelSums panel{space_.sums, rows > pixels_ ? space_.sums + pixels_ * row_bytes : nullptr,
                          std::span(space_.pixel_offsets, pixels_), channels_};
    JAX_MKL_DISPATCH(Loops, Finish)(problem_, operands_, panel);
  }

 private:
  // Pixels that are neighbours in one row of the result.
  struct Stretch {
    int64_t image, count;
    std::array<int64_t, 3> corner;  // Of the first window, in the input.
  };

  bool drops() const { return plan_.skips_padding && operands_.x_zero == 0; }

  void FindStretches(Range pixels) {
    const auto [depth, height, width] = problem_.axes;
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t image = pixel / problem_.y.pixels, within = pixel % problem_.y.pixels;
      const int64_t row = within / width.output, column = within % width.output;
      const int64_t count = std::min(width.output - column, pixels.end - pixel);
      stretches_[stretch_count_++] = {image,
                                      count,
                                      {row / height.output * depth.stride - depth.padding,
                                       row % height.output * height.stride - height.padding,
                                       column * width.stride - width.padding}};
      const int64_t block = problem_.y.block, first = image * problem_.y.size() + within * block;
      int64_t* offsets = space_.pixel_offsets + pixels_;
      for (int64_t index = 0; index < count; ++index) offsets[index] = first + index * block;
      pixels_ += count;
      pixel += count;
    }
  }

  // Fills `sources` with where each pixel finds a run.
  void Point(const Run& run, const std::byte** sources) {
    const auto [depth, height, width] = problem_.axes;
    const int64_t pixel_bytes = problem_.x.block * kStepBytes;
    const int64_t image_bytes = problem_.x.size() * kStepBytes;
    const std::byte* x = operands_.x + (group_offset_ + run.channel_offset) * kStepBytes;
    for (const Stretch& stretch : std::span(stretches_, stretch_count_)) {
      const int64_t d = stretch.corner[0] + run.position[0];
      const int64_t h = stretch.corner[1] + run.position[1];
      const int64_t w = stretch.corner[2] + run.position[2];
      const std::byte** to = std::exchange(sources, sources + stretch.count);
      if (d < 0 || d >= depth.input || h < 0 || h >= height.input) {
        std::fill_n(to, stretch.count, space_.zeros);
        continue;
      }
      const std::byte* row =
          x + stretch.image * image_bytes + (d * height.input + h) * width.input * pixel_bytes;
      int64_t first = 0, end = stretch.count;
      for (; first < end && w + first * width.stride < 0; ++first) {
        to[first] = Patch(row, w + first * width.stride, run.taps);
      }
      for (; first < end && w + (end - 1) * width.stride + run.taps > width.input; --end) {
        to[end - 1] = Patch(row, w + (end - 1) * width.stride, run.taps);
      }
      if (first == end) continue;
      const int64_t step = width.stride * pixel_bytes;
      int64_t offset = (w + first * width.stride) * pixel_bytes;
      for (int64_t index = first; index < end; ++index, offset += step) to[index] = row + offset;
    }
    *sources = space_.zeros;
  }

  // The taps from `start` of a row, of which some or all are padding.
  const std::byte* Patch(const std::byte* row, int64_t start, int64_t taps) {
    const Range real{std::max<int64_t>(start, 0), std::min(start + taps, problem_.axes[2].input)};
    if (real.size() <= 0) return space_.zeros;
    const int64_t tap_bytes = problem_.steps * kStepBytes;
    std::byte* patch = std::exchange(next_patch_, next_patch_ + taps * tap_bytes);
    std::memset(patch, operands_.x_zero, taps * tap_bytes);
    std::memcpy(patch + (real.begin - start) * tap_bytes, row + real.begin * tap_bytes,
                real.size() * tap_bytes);
    return patch;
  }

  // Leaves out the pixels whose only run is padding, and gives the number of the others.
  int64_t DropPadding() {
    int64_t kept = 0;
    for (int slot = 0; slot < pixels_; ++slot) {
      const std::byte* source = space_.sources[slot];
      space_.sources[kept] = source;
      space_.kept_slots[kept] = slot;
      kept += source != space_.zeros;
    }
    return kept;
  }

  void Multiply(const Chunk& chunk, int64_t rows) {
    next_patch_ = space_.patches;
    for (int64_t index = 0; index < chunk.runs.size(); ++index) {
      Point(plan_.runs[chunk.runs.begin + index], space_.sources + index * kMostRows);
    }
    const bool accumulate = chunk.steps.begin > 0 || drops();
    const int64_t blocks = CeilDiv(channels_.size(), kBlockOutputs);
    const int64_t block_bytes = problem_.block_bytes();
    const std::byte* weights =
        operands_.w + first_block_ * block_bytes + chunk.steps.begin * kLineBytes;

    Upcoming upcoming[kPanelBlocks];
    size_t count = 0;
    const auto fetch_weights = [&](int64_t first_block, const Chunk& next) {
      const int64_t end = std::min(first_block + kPanelBlocks, problem_.groups * problem_.blocks());
      for (int64_t block = first_block; block < end; ++block) {
        upcoming[count++] = {operands_.w + block * block_bytes + next.steps.begin * kLineBytes,
                             next.steps.size() * kLineBytes};
      }
    };
    if (&chunk != &plan_.chunks.back()) {
      fetch_weights(first_block_, *(&chunk + 1));
    } else if (plan_.keeps_weights) {
      fetch_weights(first_block_ + blocks, plan_.chunks.front());
    } else if (plan_.panels == 1 && !problem_.blocked) {
      const auto fetch = [&](const std::byte* array, DType dtype) {
        const int64_t size = SizeOf(dtype);
        upcoming[count++] = {array + space_.pixel_offsets[0] * size,
                             pixels_ * channels_.size() * size};
      };
      fetch(operands_.y, problem_.y_dtype);
      if (operands_.residual) fetch(operands_.residual, problem_.residual_dtype);
    }

    const ChunkProduct product{
        space_.sources,
        drops() ? space_.kept_slots : space_.all_slots,
        drops() ? DropPadding() : rows,
        std::span(plan_.run_steps).subspan(chunk.runs.begin, chunk.runs.size()),
        chunk.steps.size(),
        weights,
        blocks,
        block_bytes,
        space_.sums,
        accumulate,
        {upcoming, count}};
    JAX_MKL_DISPATCH(Loops, Multiply)(plan_.arithmetic, product);
  }

  const Plan& plan_;
  const Problem& problem_;
  const Operands& operands_;
  Workspace& space_;
  Range channels_;
  int64_t first_block_, group_offset_;
  int64_t pixels_ = 0, stretch_count_ = 0;
  Stretch stretches_[kMostRows];
  std::byte* next_patch_ = nullptr;
};

}  // namespace

Plan::Plan(const Problem& parsed, const Threads& available)
    : problem(parsed), arithmetic(ArithmeticOf(parsed)) {
  if (problem.instances == 0) return;
  skips_padding = SkipsPadding(problem);
  if (problem.has_products) AddRuns(*this);
  const int64_t pixels = problem.batch * problem.y.pixels;
  const int64_t lines =
      problem.groups * problem.blocks() * (chunks.empty() ? 1 : chunks.back().steps.end);
  // Reading a line of the weights costs about as much as multiplying it into this many pixels.
  constexpr int64_t kPixelsPerRead = 24;
  const double work = 1.0 * problem.instances * (pixels + kPixelsPerRead) * lines;
  threads = static_cast<int>(std::clamp<double>(work / kStepsPerThread, 1, available.count()));

  panels = problem.groups * CeilDiv(problem.outputs, kPanelOutputs);
  const int64_t wanted = threads == 1 ? 1 : CeilDiv(4 * threads, problem.instances * panels);
  pixel_parts =
      std::max(CeilDiv(pixels, kMostRows - 2), std::min(wanted, CeilDiv(pixels, kPixelsPerRead)));
  keeps_weights = lines * kLineBytes > kCachedWeightBytes && problem.y.channels * 4 > pixels;
}

void RunTask(const Plan& plan, const Operands& operands, int64_t task, Workspace& workspace) {
  Task(plan, operands, task, workspace).Compute();
}

}  // namespace jax_mkl::packed
