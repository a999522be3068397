// The forward direction: pixels are the rows of a product, and the microkernel reads their windows
// where they lie. A worker keeps one block of the filter in its cache, and passes pixels by it.
#include <cstring>

#include "kernels/conv/source.h"
#include "kernels/conv/windows.h"

namespace jax_mkl::conv {
namespace {

using gemm::kStepBytes, gemm::kLineColumns;

// A multiple of the rows of every tile.
constexpr int64_t kRowMultiple = 24;
// With fewer pixels than this, reading the filter takes a good part of the time,
constexpr int64_t kFewPixels = 512;
// and with fewer than this, packing it is not repaid.
constexpr int64_t kFewestToPack = 64;
// Each block reads the whole input, which this many columns make up for.
constexpr int64_t kFewestColumns = 64;
// A filter of several chunks is packed again for each pass of this many pixels.
constexpr int64_t kPassPixels = 96 * kRowMultiple;

// A long window on a long row has many classes of one pixel, which leave most of a tile idle.
bool WantsPaddedRows(const Problem& p) {
  const int64_t classes = Windows(p).Classes(2), length = p.axes[2].output;
  return classes >= 8 && 32 * classes > length && (length > 128 || p.pixels() < 4 * length);
}

class Direct final : public Kernel {
 public:
  Direct(const Problem& given, const Machine& machine, int threads)
      : p_(WantsPaddedRows(given) ? WithPaddedRows(given) : given),
        windows_(p_),
        arithmetic_(gemm::ArithmeticOf(p_.dtype, machine)),
        streams_filter_(p_.pixels() < kFewPixels),
        packs_(!IsReadable(p_, machine) || (!p_.packed && p_.pixels() >= kFewestToPack)) {
    const gemm::Blocking blocking(machine);
    blocks_ = CutFilter(blocking, threads);
    const Block largest = blocks_[0];
    const int64_t columns = largest.Outputs(p_).size(), size = PackedBlock{largest}.size();
    const double inputs = 1.0 * largest.Inputs(p_).size() * p_.input_pixels() / p_.output_pixels();
    const double per_pixel =
        columns + std::min<double>(inputs, largest.rows() * largest.groups.size());
    const int64_t classes = windows_.Classes(0) * windows_.Classes(1) * windows_.Classes(2);
    const auto fitting = static_cast<int64_t>(blocking.stream_size / per_pixel);
    stretch_ = RoundUp(std::min(std::max(fitting, 12 * classes), kPassPixels), kRowMultiple);
    in_result_ = IsFloat(p_.dtype) && p_.result_dtype == DType::kF32 && !p_.block &&
                 p_.outputs % blocking.lanes == 0 && blocks_.chunks() == 1;
    sums_stride_ = gemm::SkewedStride(columns + (p_.outputs % blocking.lanes ? blocking.lanes : 0));

    source_ = Source(*this, given, p_, stretch_, threads);
    packed_ = ReserveFloats(packs_ * size, threads);
    const int64_t held_pixels =
        std::min(blocks_.chunks() > 1 ? kPassPixels : stretch_, p_.pixels());
    sums_ = ReserveFloats(!in_result_ * held_pixels * sums_stride_, threads);

    const std::vector<int64_t> weights = blocks_.Weights(blocking.lanes, blocks_.chunks());
    const int64_t least = blocks_.chunks() > 1 ? kPassPixels : std::max(stretch_, kFewPixels / 2);
    outline_.schedule = {weights, p_.pixels(), threads, 1.0 * least * weights[0]};
    outline_.name = OwnName(p_.packed        ? "packed"
                            : p_.pointwise() ? "pointwise"
                                             : "indirect",
                            machine);
    if (arithmetic_ == gemm::Arithmetic::kBytesWithVnni) outline_.name += "_vnni";
    outline_.l2_floats = size + static_cast<int64_t>(2 * std::min(fitting, stretch_) * per_pixel);
    outline_.cycles = Cycles(machine);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    const void* source = source_.Prepare(threads, buffers, scratch);
    std::vector<int64_t> held(threads.count(), -1);
    ForPieces(threads, [&](const gemm::Schedule::Piece& piece, int worker) {
      Task task{buffers, source, scratch, worker, held[worker]};
      const int64_t longest = blocks_.chunks() > 1 ? kPassPixels : piece.range.size();
      for (const Range pass : Pieces(piece.range, longest)) {
        for (int64_t chunk = 0; chunk < blocks_.chunks(); ++chunk) {
          RunChunk(task, pass, piece.block * blocks_.chunks() + chunk);
        }
      }
    });
  }

 private:
  struct Task {
    const Buffers& buffers;
    const void* source;
    std::byte* scratch;
    int worker;
    int64_t& held;  // The block that the worker has packed.
    Windows::Sorted sorted = {};
    std::vector<gemm::Segment> segments = {};
    gemm::Lookahead lookahead = {};
  };

  Blocks CutFilter(const gemm::Blocking& blocking, int threads) const {
    // A filter that streams leaves room for its next block, and is shared out before the pixels.
    const int64_t size = blocking.block_size / (streams_filter_ ? 3 : 1);
    int64_t columns = std::max(size / std::max<int64_t>(p_.taps() * p_.steps(), 1), kFewestColumns);
    // Rows of a plain filter are read in long stretches.
    if (!packs_ && !p_.packed) columns = 8 * kFewestColumns;
    columns = std::min(columns, blocking.stream_size / (2 * kRowMultiple));
    if (p_.outputs > p_.pixels()) columns = std::min(columns, CeilDiv(p_.outputs, threads));
    const int64_t multiple = std::max(blocking.panel_width, kLineColumns);
    return Blocks(p_, size, Pieces({0, p_.outputs}, columns, multiple));
  }

  double Cycles(const Machine& machine) const {
    const auto& [depth, height, width] = p_.axes;
    const double taps = windows_.MeanTaps();
    const bool joined = p_.groups == 1 && width.dilation == 1 && width.spread == 1;
    const int64_t phases = depth.spread * height.spread * width.spread;
    const int64_t rows = CeilDiv(std::min(stretch_, p_.pixels()), phases);
    const double product = gemm::ProductCycles(machine, {rows, p_.outputs}, taps * p_.steps(),
                                               joined ? taps / width.taps : taps);
    const double finish = in_result_ ? 0 : 4 + 1.5 * p_.output_channels() / machine.lanes();
    return p_.pixels() * (p_.groups * product / rows + finish + 2);
  }

  Panels Hold(Task& task, int64_t index) const {
    const PackedBlock packed{blocks_[index]};
    if (!packs_) return PanelsInPlace(p_, task.buffers.factor, packed.block);
    float* room = packed_.in(task.scratch, task.worker);
    if (task.held == index) return packed.At(room);
    task.held = index;
    return packed.Pack(p_, task.buffers.factor, room);
  }

  void RunChunk(Task& task, Range pass, int64_t index) const {
    const Block block = blocks_[index];
    const Panels panels = Hold(task, index);
    const Range channels = block.Outputs(p_);
    const bool first = index % blocks_.chunks() == 0, last = (index + 1) % blocks_.chunks() == 0;
    gemm::Epilogue epilogue = EpilogueOf(p_, task.buffers);
    const void* bias = in_result_ ? std::exchange(epilogue.bias, nullptr) : nullptr;
    const int64_t stride = in_result_ ? p_.output_channels() : sums_stride_;
    for (const Range pixels : Pieces(pass, stretch_, kRowMultiple)) {
      float* sums = in_result_ ? static_cast<float*>(epilogue.result) + channels.begin
                               : sums_.in(task.scratch, task.worker);
      sums += stride * (in_result_ ? pixels.begin : first && last ? 0 : pixels.begin - pass.begin);
      LookAhead(task, pass, pixels, index);
      Multiply(task, pixels, block, panels, {sums, stride * kStepBytes}, !first, bias);
      if (last && !(in_result_ && epilogue.trivial()))
        Finish(epilogue, sums, stride, pixels, channels);
    }
  }

  void LookAhead(Task& task, Range pass, Range pixels, int64_t index) const {
    const Block block = blocks_[index];
    const bool last = (index + 1) % blocks_.chunks() == 0, turns = pixels.end == pass.end && !last;
    task.lookahead.Restart(pixels.size() * block.groups.size() * block.columns.size() *
                           (block.rows() * taps_inside_));
    const int64_t begin = turns ? pass.begin : pixels.end, size = source_.step_bytes();
    const Range next{begin, std::min(begin + pixels.size(), p_.pixels())};
    const Range steps = blocks_[index + turns].Inputs(p_);
    if (streams_filter_ && index + 1 < blocks_.count()) {
      if (pixels.end == pass.end)
        Fetch(ViewOf(p_, task.buffers.factor, blocks_[index + 1]), task.lookahead);
    }
    windows_.Fetch(next, task.source, p_.groups * p_.steps() * size,
                   {steps.begin * size, steps.end * size}, task.lookahead);
    const auto fetch = [&](const void* array, DType dtype, Range some) {
      const Range channels = block.Outputs(p_);
      const int64_t size = SizeOf(dtype), stride = p_.output_channels() * size;
      if (!array || !last || p_.block) return;
      task.lookahead.Add(array, some.begin * stride + channels.begin * size, channels.size() * size,
                         some.size(), stride);
    };
    fetch(task.buffers.result, p_.result_dtype, in_result_ ? next : pixels);
    fetch(task.buffers.residual, p_.residual_dtype, pixels);
  }

  void Multiply(Task& task, Range pixels, const Block& block, const Panels& panels,
                gemm::Rows<void> sums, bool accumulates, const void* bias) const {
    const void* source =
        source_.Read(task.source, pixels, block.Inputs(p_), task.scratch, task.worker);
    std::vector<uint32_t> offsets;
    windows_.Sort(pixels, task.sorted);
    for (const Windows::Class& some : task.sorted.classes) {
      windows_.FindSegments(some, block, panels.tap_rows, task.segments);
      for (int64_t index = 0; index < block.groups.size(); ++index) {
        const int64_t group = block.groups.begin + index;
        gemm::Product product{some.rows.size(),
                              block.columns.size(),
                              {Advance(source, windows_.StepOffset(group * p_.steps())),
                               windows_.pixel_bytes(), &task.sorted.sources[some.rows.begin]},
                              task.segments,
                              panels.OfGroup(index),
                              {static_cast<float*>(sums.data) + index * p_.outputs, sums.stride,
                               &task.sorted.places[some.rows.begin]},
                              task.lookahead,
                              accumulates};
        product.arithmetic = arithmetic_;
        if (bias) product.addend = Advance(bias, block.Group(group).Outputs(p_).begin * kStepBytes);
        if (task.buffers.zero) product.addend = ZeroOffsets(product, task.buffers.zero, offsets);
        gemm::Multiply(product);
      }
    }
  }

  // What makes up for bytes that stand for zero without being 0: minus their own product.
  static const void* ZeroOffsets(const gemm::Product& product, uint8_t zero,
                                 std::vector<uint32_t>& room) {
    std::vector<gemm::Segment> segments(product.segments.begin(), product.segments.end());
    int64_t longest = 0;
    for (gemm::Segment& segment : segments) {
      segment.a_offset = 0;
      longest = std::max(longest, segment.steps);
    }
    const int64_t columns = RoundUp(product.columns, kLineColumns);
    room.assign(columns + longest, zero * 0x01010101u);
    gemm::Product zeros{1,         product.columns,  {room.data() + columns, 0}, segments,
                        product.b, {room.data(), 0}, product.lookahead};
    zeros.arithmetic = product.arithmetic;
    gemm::Multiply(zeros);
    for (uint32_t& sum : std::span(room.data(), columns)) sum = -sum;
    return room.data();
  }

  void Finish(const gemm::Epilogue& epilogue, const float* sums, int64_t stride, Range pixels,
              Range channels) const {
    const int64_t all = p_.output_channels(), block = p_.block, image = p_.output_pixels();
    if (!block) {
      return gemm::Finish(epilogue, {sums, stride, pixels.size(), channels,
                                     pixels.begin * all + channels.begin, all});
    }
    for (int64_t at = pixels.begin, count; at < pixels.end; at += count, sums += count * stride) {
      count = std::min(image - at % image, pixels.end - at);
      for (int64_t first = channels.begin; first < channels.end; first += block) {
        const Range some{first, std::min(first + block, channels.end)};
        const int64_t offset =
            (at / image * RoundUp(all, block) + first) * image + at % image * block;
        // The channels that only fill the last block are zero.
        float* result = static_cast<float*>(epilogue.result) + offset;
        if (some.size() < block) std::fill_n(result, count * block, 0.0f);
        gemm::Finish(epilogue,
                     {sums + (first - channels.begin), stride, count, some, offset, block});
      }
    }
  }

  Problem p_;
  Windows windows_;
  gemm::Arithmetic arithmetic_;
  bool streams_filter_, packs_;
  double taps_inside_ = windows_.MeanTaps() / p_.taps();
  Blocks blocks_;
  int64_t stretch_, sums_stride_;
  bool in_result_;  // Whether the sums are made where the result lies.
  Source source_;
  Region packed_, sums_;
};

}  // namespace

Planned PlanDirect(const Problem& problem, const Machine& machine, int threads) {
  const auto too_spread = [](const Axis& axis) { return axis.spread > kLongestSpread; };
  if (std::ranges::any_of(problem.axes, too_spread)) return nullptr;
  return std::make_unique<Direct>(problem, machine, threads);
}

}  // namespace jax_mkl::conv
