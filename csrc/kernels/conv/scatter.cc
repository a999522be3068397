// The forward direction for few output channels or a long spread. Each input pixel is multiplied by
// the whole filter, which fills the vectors, and the products are added to the pixels they belong
// to.
//
// A worker owns a band of the result. It takes every input pixel that reaches the band, so
// neighbouring bands repeat a little of each other's work.
#include "kernels/conv/source.h"
#include "kernels/conv/windows.h"

namespace jax_mkl::conv {
namespace {

using gemm::kStepBytes;

// Deeper products are added to the result in several parts.
constexpr int64_t kDeepest = 512;

class Scatter final : public Kernel {
 public:
  Scatter(const Problem& p, const Machine& machine, int threads)
      : p_(p),
        reversed_(p.Reversed()),
        windows_(reversed_),
        outer_(*std::find_if_not(reversed_.axes.begin(), reversed_.axes.end() - 1,
                                 std::mem_fn(&Axis::trivial))) {
    const gemm::Blocking blocking(machine);
    blocks_ = Blocks(reversed_, blocking.block_size, Pieces({0, p.inputs}, kDeepest));
    const Block largest = blocks_[0];
    stride_ = gemm::SkewedStride(largest.rows());
    stretch_ = std::clamp<int64_t>(blocking.l1_size / stride_ / 24, 1, 8) * 24;
    const int64_t slice = p.output_pixels() / outer_.input * p.output_channels();
    const int64_t overlap = std::max<int64_t>(outer_.extent() - outer_.stride, 0);
    // A band makes up for its overlap, and for packing the filter if that has several blocks.
    const int64_t repaying =
        blocks_.count() > 1 ? CeilDiv(512 * outer_.input, p.input_pixels()) : 1;
    const int64_t slices = p.batch * outer_.input;
    band_ = std::min(std::max({blocking.stream_size / slice, 16 * overlap, repaying}), slices);

    const Problem flat = p.Flattened(p.input_pixels());
    source_ = Source(*this, flat, flat, stretch_, threads);
    packed_ = ReserveFloats(PackedBlock{largest, true}.size(), threads);
    products_ = ReserveFloats(stretch_ * stride_, threads);
    sums_ = ReserveFloats((p.dtype != DType::kF32) * band_ * slice, threads);

    outline_.name = OwnName("scatter", machine);
    outline_.schedule = {std::array<int64_t, 1>{1}, slices, threads, 1.0 * band_};
    outline_.l2_floats = PackedBlock{largest, true}.size() + stretch_ * stride_;
    const Axis& width = p.axes[2];
    const int64_t joined = p.groups == 1 && width.dilation == 1 ? width.taps : 1;
    const double adding =
        p.taps() / joined * (12 + 2.0 * CeilDiv(joined * p.outputs, machine.lanes()));
    const double product =
        gemm::ProductCycles(machine, {stretch_, p.taps() * p.outputs}, p.inputs, 1);
    outline_.cycles = p.batch * p.input_pixels() * (p.groups * (product / stretch_ + adding) + 4) +
                      2.0 * p.output_size() / machine.lanes();
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    const gemm::Epilogue epilogue = EpilogueOf(p_, buffers);
    const int64_t channels = p_.output_channels(), slice = p_.output_pixels() / outer_.input;
    std::vector<int64_t> held(threads.count(), -1);
    ForPieces(threads, [&](const gemm::Schedule::Piece& piece, int worker) {
      for (const Range band : Pieces(piece.range, band_)) {
        const Range owned{band.begin * slice * channels, band.end * slice * channels};
        float* sums = p_.dtype == DType::kF32 ? static_cast<float*>(buffers.result) + owned.begin
                                              : sums_.in(scratch, worker);
        std::fill_n(sums, owned.size(), 0.0f);
        for (int64_t index = 0; index < blocks_.count(); ++index) {
          const PackedBlock packed{blocks_[index], true};
          float* room = packed_.in(scratch, worker);
          if (held[worker] != index) packed.Pack(reversed_, buffers.factor, room);
          held[worker] = index;
          AddBlock(buffers, packed.block, packed.At(room), Reaching(band), {sums, owned}, scratch,
                   worker);
        }
        if (epilogue.trivial()) continue;
        gemm::Finish(epilogue,
                     {sums, channels, band.size() * slice, {0, channels}, owned.begin, channels});
      }
    });
  }

 private:
  struct Band {
    float* sums;
    Range elements;  // Of the result.
  };

  // The input pixels that reach some slices of the result, which count over the whole batch.
  Range Reaching(Range slices) const {
    const auto first_from = [&](int64_t slice, int64_t shift) {
      const int64_t start = std::max<int64_t>(slice % outer_.input + shift + outer_.padding, 0);
      const int64_t at = std::min(CeilDiv(start, outer_.stride), outer_.output);
      return (slice / outer_.input * outer_.output + at) * (p_.input_pixels() / outer_.output);
    };
    return {first_from(slices.begin, 1 - outer_.extent()), first_from(slices.end - 1, 1)};
  }

  void AddBlock(const Buffers& buffers, const Block& block, const Panels& panels, Range reaching,
                Band band, std::byte* scratch, int worker) const {
    if (reaching.size() <= 0) return;
    const int64_t channels = p_.input_channels(), size = SizeOf(p_.dtype);
    const Range read = block.Outputs(reversed_);
    const gemm::Segment depth{0, 0, block.columns.size()};
    float* products = products_.in(scratch, worker);
    Windows::Sorted sorted;
    gemm::Lookahead lookahead;
    for (const Range pixels : Pieces(reaching, stretch_)) {
      const void* source = source_.Read(buffers.source, pixels, read, scratch, worker);
      windows_.Sort(pixels, sorted);
      lookahead.Restart(pixels.size() * read.size() * block.rows());
      lookahead.Add(buffers.source, (pixels.end * channels + read.begin) * size, read.size() * size,
                    pixels.size(), channels * size);
      for (int64_t index = 0; index < block.groups.size(); ++index) {
        const int64_t first = pixels.begin * channels + read.begin + index * p_.inputs;
        gemm::Multiply({pixels.size(),
                        block.rows(),
                        {Advance(source, first * kStepBytes), channels * kStepBytes},
                        {&depth, 1},
                        panels.OfGroup(index),
                        {products, stride_ * kStepBytes},
                        lookahead});
        AddProducts(products, sorted, block.Group(block.groups.begin + index), band);
      }
    }
  }

  void AddProducts(const float* products, const Windows::Sorted& sorted, const Block& block,
                   const Band band) const {
    const auto add = JAX_MKL_DISPATCH(gemm::PackLoops, Add);
    std::vector<gemm::Segment> segments;
    for (const Windows::Class& some : sorted.classes) {
      windows_.FindSegments(some, block, block.steps.size(), segments);
      for (int64_t row = some.rows.begin; row < some.rows.end; ++row) {
        const float* from = products + sorted.places[row] * stride_;
        const int64_t corner = (sorted.sources[row] * p_.groups + block.groups.begin) * p_.outputs;
        for (const gemm::Segment& segment : segments) {
          const int64_t start = corner + segment.a_offset / kStepBytes;
          const int64_t begin = std::max(start, band.elements.begin);
          const int64_t count = std::min(start + segment.steps, band.elements.end) - begin;
          if (count <= 0) continue;
          add(from + segment.b_row + (begin - start), count,
              band.sums + (begin - band.elements.begin));
        }
      }
    }
  }

  Problem p_, reversed_;  // The windows of the second lie on the result of the first.
  Windows windows_;
  Axis outer_;  // Bands are slices along this axis.
  Blocks blocks_;
  int64_t stride_, stretch_, band_;
  Source source_;
  Region packed_, products_, sums_;
};

}  // namespace

Planned PlanScatter(const Problem& problem, const Machine& machine, int threads) {
  const auto strided = [](const Axis& axis) { return axis.stride > 1; };
  if (problem.packed || std::ranges::any_of(problem.axes, strided)) return nullptr;
  return std::make_unique<Scatter>(problem, machine, threads);
}

}  // namespace jax_mkl::conv
