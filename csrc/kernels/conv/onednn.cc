// Convolution by oneDNN's kernels, in the weight layout that they choose.
#include "runtime/onednn.h"

#include <algorithm>
#include <utility>

#include "gemm/pack.h"
#include "kernels/conv/kernel.h"
#include "kernels/conv/onednn_faults.h"
#include "kernels/conv/trial.h"
#include "runtime/machine.h"
#include "runtime/trust.h"

namespace jax_mkl::conv {
namespace {

using dnnl::memory;

// Each chunk reads all the weights, which this many pixels make up for.
constexpr int64_t kChunkPixels = 384;
// oneDNN unrolls a window's rows into code.
constexpr int64_t kMostTapsPerAxis = 64;

// oneDNN counts in 32 bits. Windows of padding alone, which a dilation above the input's size can
// also make, go to its reference kernels or crash (oneDNN#5942).
bool IsOrdinary(const Problem& problem) {
  constexpr int64_t kMostElements = 1 << 28;
  const auto ordinary = [](const Axis& axis) {
    return axis.taps <= kMostTapsPerAxis && axis.extent() <= 2 * axis.input + 1 &&
           std::max(axis.stride, axis.dilation) <= axis.input && axis.padding >= 0 &&
           axis.padding < axis.extent() && axis.high_padding() > -axis.stride &&
           axis.high_padding() < axis.extent();
  };
  return std::ranges::all_of(problem.axes, ordinary) && problem.filter_size() <= kMostElements &&
         problem.batch <= kMostElements &&
         problem.input_pixels() * problem.input_channels() <= kMostElements &&
         problem.output_pixels() * problem.output_channels() <= kMostElements;
}

bool IsFast(const dnnl::primitive_desc_base& descriptor) {
  if (!descriptor) return false;
  const std::string_view name = descriptor.impl_info_str();
  return name.starts_with("jit") || name.starts_with("brg") || name.starts_with("brdgmm");
}

// A problem in oneDNN's terms. The factors have the type `compute`, and results are float32.
class Descriptors {
 public:
  Descriptors(const Problem& problem, DType compute)
      : problem_(problem),
        compute_(compute),
        x_{problem.batch, problem.input_channels()},
        y_{problem.batch, problem.output_channels()},
        w_{problem.outputs, problem.inputs},
        w_strides_{problem.filter.output, problem.filter.input} {
    if (problem.groups > 1) {
      w_.insert(w_.begin(), problem.groups);
      w_strides_.insert(w_strides_.begin(), problem.filter.group);
    }
    int64_t tap_stride = problem.filter.tap * problem.taps();
    for (const Axis& axis : problem.axes) {
      if (axis.trivial() && &axis != &problem.axes.back()) continue;
      x_.push_back(axis.input);
      y_.push_back(axis.output);
      w_.push_back(axis.taps);
      w_strides_.push_back(tap_stride /= axis.taps);
      strides_.push_back(axis.stride);
      gaps_.push_back(axis.dilation - 1);
      low_.push_back(axis.padding);
      high_.push_back(std::max<int64_t>(axis.high_padding(), 0));
    }
  }

  memory::desc PlainFilter() const { return {w_, ToOneDnn(problem_.dtype), w_strides_}; }

  memory::desc Bias(DType dtype) const {
    return {{problem_.output_channels()}, ToOneDnn(dtype), memory::format_tag::x};
  }

  dnnl::convolution_forward::primitive_desc Forward(bool bias, DType result) const {
    return {Engine(),
            dnnl::prop_kind::forward_training,
            kDirect,
            ChannelsLast(x_, compute_),
            AnyFilter(compute_),
            bias ? Bias(DType::kF32) : memory::desc(),
            ChannelsLast(y_, result),
            strides_,
            gaps_,
            low_,
            high_,
            SharedAttributes(),
            true};
  }

  dnnl::convolution_backward_data::primitive_desc InputGrad() const {
    const auto hint = Forward(false, compute_);
    if (!hint) return {};
    return {Engine(),
            kDirect,
            ChannelsLast(x_, DType::kF32),
            AnyFilter(compute_),
            ChannelsLast(y_, compute_),
            strides_,
            gaps_,
            low_,
            high_,
            hint,
            SharedAttributes(),
            true};
  }

  dnnl::convolution_backward_weights::primitive_desc FilterGrad() const {
    const auto hint = Forward(false, compute_);
    if (!hint) return {};
    return {Engine(),
            kDirect,
            ChannelsLast(x_, compute_),
            AnyFilter(DType::kF32),
            problem_.has_bias ? Bias(DType::kF32) : memory::desc(),
            ChannelsLast(y_, compute_),
            strides_,
            gaps_,
            low_,
            high_,
            hint,
            SharedAttributes(),
            true};
  }

 private:
  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  memory::desc AnyFilter(DType dtype) const {
    return {w_, ToOneDnn(dtype), memory::format_tag::any};
  }

  const Problem& problem_;
  DType compute_;
  memory::dims x_, y_, w_, w_strides_, strides_, gaps_, low_, high_;
};

class OneDnnKernel : public Kernel {
 public:
  explicit operator bool() const { return static_cast<bool>(convolution_); }
  const Usage& usage() const { return convolution_.usage(); }

 protected:
  struct Reorder {
    Primitive primitive;
    int threads = 1;
    Region scratch;

    void Run(const Threads& all, const void* from, void* to, std::byte* memory) const {
      primitive.Run(all.AtMost(threads), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}},
                    scratch.in(memory));
    }
  };

  OneDnnKernel(const Problem& problem, DType compute, bool on_trial)
      : Kernel(on_trial * kTrialCanaryBytes),
        problem_(problem),
        compute_(compute),
        on_trial_(on_trial) {}

  void Take(const dnnl::primitive_desc_base& descriptor, std::initializer_list<int> ids) {
    convolution_ = Marked({descriptor, ids, problem_.operation(), compute_, KindsOf(problem_)});
    outline_.name = convolution_.name() + (widens() ? " in float32" : "");
    outline_.widens = widens();
  }

  Primitive Marked(const Primitive& primitive) const {
    return on_trial_ ? primitive.ForTrial() : primitive;
  }

  // It is tested, and tried, as part of the convolution.
  Reorder PlanReorder(const memory::desc& from, const memory::desc& to, const Threads& threads) {
    const int count = threads.ForBytes(static_cast<int64_t>(to.get_size())).count();
    const OneDnnThreads planned(count);
    const Primitive primitive(
        dnnl::reorder::primitive_desc(Engine(), from, Engine(), to, SharedAttributes()),
        {DNNL_ARG_FROM, DNNL_ARG_TO}, "conv_weights", problem_.dtype);
    return {Marked(primitive), count, Reserve(primitive.scratch_bytes())};
  }

  bool widens() const { return compute_ != problem_.dtype; }

  // `count` elements as the kernel reads them: where they are, or widened into `room`.
  const void* Readable(const Threads& threads, const void* data, int64_t count, float* room) const {
    if (!widens()) return data;
    const int parts = threads.ForBytes(count * 4).count();
    threads.For(parts, [&](int64_t index, int) {
      const Range part = Range::Part(count, parts, index);
      gemm::Widen(problem_.dtype, Advance(data, part.begin * SizeOf(problem_.dtype)), part.size(),
                  room + part.begin);
    });
    return room;
  }

  Problem problem_;
  DType compute_;
  bool on_trial_;
  Primitive convolution_;
  Region weights_, kernel_scratch_;
};

// The forward direction and the input's gradient. The batch is cut into chunks of whole units
// (images, or the pixels of a pointwise problem), and one thread takes a chunk through the
// convolution and the epilogue. With too few units, all threads share one chunk.
class OneDnnForward final : public OneDnnKernel {
 public:
  OneDnnForward(const Problem& problem, DType compute, const Threads& threads,
                bool on_trial = false)
      : OneDnnKernel(problem, compute, on_trial),
        units_(problem.pointwise() ? problem.pixels() : problem.batch),
        unit_source_(problem.AsForward().input_size() / units_),
        unit_pixels_(problem.AsForward().pixels() / units_),
        channels_(problem.AsForward().output_channels()),
        chunk_units_(UnitsPerChunk(threads.count())),
        shared_(chunk_units_ == units_),
        adds_bias_(problem.has_bias && problem.forward() && problem.dtype == DType::kF32) {
    Problem chunk = problem;
    chunk.batch = problem.pointwise() ? 1 : chunk_units_;
    if (problem.pointwise()) chunk.axes[2] = {chunk_units_, chunk_units_};
    const Descriptors descriptors(chunk, compute);
    const OneDnnThreads planned(shared_ ? threads.count() : 1);
    const auto descriptor = problem.forward()
                                ? dnnl::primitive_desc(descriptors.Forward(adds_bias_, DType::kF32))
                                : dnnl::primitive_desc(descriptors.InputGrad());
    if (!IsFast(descriptor)) return;
    Take(descriptor, {source_id(), DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, result_id()});
    const memory::desc packed = descriptor.weights_desc(0);
    pack_ = PlanReorder(descriptors.PlainFilter(), packed, threads);

    const int workers = shared_ ? 1 : threads.count();
    const bool staged = problem.dtype != DType::kF32 || units_ % chunk_units_ != 0;
    weights_ = Reserve(static_cast<int64_t>(packed.get_size()));
    kernel_scratch_ = Reserve(convolution_.scratch_bytes(), workers);
    source_ = ReserveFloats(widens() * chunk_units_ * unit_source_, workers);
    sums_ = ReserveFloats(staged * chunk_units_ * unit_pixels_ * channels_, workers);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    pack_.Run(threads, buffers.factor, weights_.in(scratch), scratch);
    threads.For(CeilDiv(units_, chunk_units_), [&](int64_t chunk, int worker) {
      RunChunk(shared_ ? threads : Threads(), buffers, chunk * chunk_units_, scratch, worker);
    });
  }

 private:
  int source_id() const { return problem_.forward() ? DNNL_ARG_SRC : DNNL_ARG_DIFF_DST; }
  int result_id() const { return problem_.forward() ? DNNL_ARG_DST : DNNL_ARG_DIFF_SRC; }

  int64_t UnitsPerChunk(int threads) const {
    // A chunk's result should still be in the second-level cache when the epilogue reads it.
    const int64_t room = gemm::Blocking(ThisMachine()).block_size * 3 / 5;
    const int64_t unit_size = std::max(unit_pixels_ * channels_, unit_source_);
    const int64_t wanted = std::max(room / unit_size, CeilDiv(kChunkPixels, unit_pixels_));
    const int64_t fewest = CeilDiv(kChunkPixels / 4, unit_pixels_);
    // The last chunk overlaps the one before it, and the last round may leave threads idle.
    const int64_t first = CeilDiv(units_, RoundUp(CeilDiv(units_, wanted), threads));
    for (int64_t size = first; size >= std::max(fewest, first - 64); --size) {
      const int64_t chunks = CeilDiv(units_, size);
      const bool little_overlap = (chunks * size - units_) * 64 <= units_;
      if (little_overlap && (RoundUp(chunks, threads) - chunks) * 12 <= chunks) return size;
    }
    return units_;
  }

  void RunChunk(const Threads& threads, Buffers buffers, int64_t first_unit, std::byte* scratch,
                int worker) const {
    const int64_t start = std::min(first_unit, units_ - chunk_units_);
    const int64_t channels = channels_;
    const bool in_place = problem_.dtype == DType::kF32 && start == first_unit;
    float* sums = in_place ? static_cast<float*>(buffers.result) + start * unit_pixels_ * channels
                           : sums_.in(scratch, worker);
    const void* source =
        Readable(threads, Advance(buffers.source, start * unit_source_ * SizeOf(problem_.dtype)),
                 chunk_units_ * unit_source_, source_.in(scratch, worker));
    const void* bias = adds_bias_ ? std::exchange(buffers.bias, nullptr) : nullptr;
    convolution_.Run(threads,
                     {{source_id(), source},
                      {DNNL_ARG_WEIGHTS, weights_.in(scratch)},
                      {DNNL_ARG_BIAS, bias},
                      {result_id(), sums}},
                     kernel_scratch_.in(scratch, worker));
    const gemm::Epilogue epilogue = EpilogueOf(problem_, buffers);
    if (in_place && epilogue.trivial()) return;

    const int64_t pixels = (start + chunk_units_ - first_unit) * unit_pixels_;
    const int parts = threads.ForBytes(pixels * channels * 2).count();
    threads.For(parts, [&](int64_t index, int) {
      const Range part = Range::Part(pixels, parts, index);
      const int64_t begin = first_unit * unit_pixels_ + part.begin;
      const float* first = sums + (begin - start * unit_pixels_) * channels;
      gemm::Finish(epilogue,
                   {first, channels, part.size(), {0, channels}, begin * channels, channels});
    });
  }

  int64_t units_, unit_source_, unit_pixels_, channels_, chunk_units_;
  bool shared_, adds_bias_;

  Reorder pack_;
  Region source_, sums_;
};

class OneDnnFilterGrad final : public OneDnnKernel {
 public:
  OneDnnFilterGrad(const Problem& problem, DType compute, const Threads& threads,
                   bool on_trial = false)
      : OneDnnKernel(problem, compute, on_trial) {
    const Descriptors descriptors(problem, compute);
    const OneDnnThreads planned(threads.count());
    const auto descriptor = descriptors.FilterGrad();
    if (!IsFast(descriptor)) return;
    Take(descriptor, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_BIAS});
    const memory::desc packed = descriptor.diff_weights_desc();
    unpack_ = PlanReorder(packed, descriptors.PlainFilter(), threads);
    if (problem.has_bias) {
      round_bias_ =
          PlanReorder(descriptors.Bias(DType::kF32), descriptors.Bias(problem.dtype), threads);
    }
    weights_ = Reserve(static_cast<int64_t>(packed.get_size()));
    kernel_scratch_ = Reserve(convolution_.scratch_bytes());
    bias_ = ReserveFloats(problem.output_channels());
    x_ = ReserveFloats(widens() * problem.input_size());
    dy_ = ReserveFloats(widens() * problem.output_size());
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    convolution_.Run(
        threads,
        {{DNNL_ARG_SRC, Readable(threads, buffers.source, problem_.input_size(), x_.in(scratch))},
         {DNNL_ARG_DIFF_DST,
          Readable(threads, buffers.factor, problem_.output_size(), dy_.in(scratch))},
         {DNNL_ARG_DIFF_WEIGHTS, weights_.in(scratch)},
         {DNNL_ARG_DIFF_BIAS, problem_.has_bias ? bias_.in(scratch) : nullptr}},
        kernel_scratch_.in(scratch));
    unpack_.Run(threads, weights_.in(scratch), buffers.result, scratch);
    if (problem_.has_bias) round_bias_.Run(threads, bias_.in(scratch), buffers.bias_grad, scratch);
  }

 private:
  Reorder unpack_, round_bias_;
  Region bias_, x_, dy_;
};

template <class Candidate>
Planned PlanIfTrusted(const Problem& problem, DType compute, const Threads& threads) {
  auto kernel = std::make_unique<Candidate>(problem, compute, threads);
  if (!*kernel) return nullptr;
  const Usage& usage = kernel->usage();
  const bool may_run = MayRun(usage, HasKnownFault(usage, problem), [&] {
    // oneDNN may choose another implementation for the small problem, which would prove nothing.
    for (const Problem& tried : {SmallProblemLike(problem), WithoutEpilogue(problem)}) {
      const Candidate candidate(tried, compute, threads, /*on_trial=*/true);
      if (candidate.outline().name == kernel->outline().name)
        return PassesTrial(candidate, usage, tried, threads);
    }
    return false;
  });
  return may_run ? std::move(kernel) : nullptr;
}

template <class Candidate>
Planned PlanInFastestType(const Problem& problem, const Threads& threads) {
  // Elsewhere oneDNN refuses a half type, or emulates it at a greater cost than widening it first.
  if (ThisMachine().MultipliesNatively(problem.dtype)) {
    if (auto kernel = PlanIfTrusted<Candidate>(problem, problem.dtype, threads)) return kernel;
  }
  return PlanIfTrusted<Candidate>(problem, DType::kF32, threads);
}

}  // namespace

Planned PlanOneDnn(const Problem& problem, const Threads& threads) {
  if (!IsOrdinary(problem)) return nullptr;
  return problem.filter_grad() ? PlanInFastestType<OneDnnFilterGrad>(problem, threads)
                               : PlanInFastestType<OneDnnForward>(problem, threads);
}

}  // namespace jax_mkl::conv
