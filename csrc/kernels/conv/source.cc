#include "kernels/conv/source.h"

#include <cstring>

#include "gemm/pack.h"

namespace jax_mkl::conv {

using gemm::kStepBytes;

Problem WithPaddedRows(const Problem& problem) {
  Problem padded = problem;
  Axis& row = padded.axes[2];
  const int64_t low = std::max<int64_t>(row.padding, 0);
  const int64_t added = low + std::max<int64_t>(row.high_padding(), 0);
  if (row.spread > 1 || added > 2 * row.input || problem.block || IsByte(problem.dtype)) {
    return problem;
  }
  row.input += added;
  row.padding -= low;
  return padded;
}

Source::Source(Kernel& kernel, const Problem& p, const Problem& read, int64_t stretch, int threads,
               int64_t pitch)
    : problem_(p), row_(read.axes[2]), pitch_(pitch) {
  const bool converts =
      p.inputs > 0 && p.dtype != DType::kF32 && (p.dtype != DType::kU8 || p.inputs % 4 != 0);
  // Where windows do not overlap, each worker widens what it is about to read.
  if (!pitch && converts && IsFloat(p.dtype) && p.pointwise()) pitch_ = p.input_channels();
  whole_ = !pitch_ && (converts || row_.input != p.axes[2].input);
  if (pitch_) copy_ = kernel.ReserveFloats(stretch * pitch_ + gemm::kLineColumns, threads);
  if (whole_) copy_ = kernel.ReserveFloats(p.batch * read.input_pixels() * p.groups * p.steps());
}

void Source::Copy(const Buffers& buffers, Range pixels, std::byte* to) const {
  const Problem& p = problem_;
  const void* from = Advance(buffers.source, pixels.begin * p.input_channels() * SizeOf(p.dtype));
  if (IsFloat(p.dtype)) {
    gemm::Widen(p.dtype, from, pixels.size() * p.input_channels(), reinterpret_cast<float*>(to),
                twin());
  } else {
    JAX_MKL_DISPATCH(gemm::PackLoops, PackBytes)
    (p.dtype, from, pixels.size() * p.groups, p.inputs, buffers.zero, to);
  }
}

Buffers Source::Prepare(const Threads& threads, const Buffers& buffers, std::byte* scratch) const {
  if (!whole_) return buffers;
  const Problem& p = problem_;
  const int64_t pixels = p.batch * p.input_pixels(), bytes = p.groups * p.steps() * kStepBytes;
  const bool pads = row_.input != p.axes[2].input;
  const int64_t length = pads ? p.axes[2].input : pixels, padded = pads ? row_.input : pixels;
  const int64_t low = p.axes[2].padding - row_.padding, high = padded - length - low;
  std::byte* const copy = copy_.in<std::byte>(scratch);
  const int parts = threads.ForBytes(pixels * bytes).count();
  threads.For(parts, [&](int64_t index, int) {
    const Range part = Range::Part(pixels, parts, index);
    for (int64_t at = part.begin, count; at < part.end; at += count) {
      const int64_t column = at % length;
      count = std::min(length - column, part.end - at);
      std::byte* row = copy + at / length * padded * bytes;
      if (column == 0) std::memset(row, 0, low * bytes);
      Copy(buffers, {at, at + count}, row + (low + column) * bytes);
      if (column + count == length) std::memset(row + (low + length) * bytes, 0, high * bytes);
    }
  });
  Buffers prepared = buffers;
  prepared.source = copy;
  return prepared;
}

void Source::Fetch(const Buffers& prepared, const Windows& windows, Range pixels, Range steps,
                   gemm::Lookahead& lookahead) const {
  if (prepared.source_prologue) return prepared.source_prologue->Fetch(pixels, steps, lookahead);
  const int64_t size = pitch_ ? SizeOf(problem_.dtype) : kStepBytes;
  for (int half = 0; half <= (pitch_ && problem_.paired); ++half) {
    windows.Fetch(pixels, Advance(prepared.source, half * twin() * size),
                  problem_.groups * problem_.steps() * size, {steps.begin * size, steps.end * size},
                  lookahead);
  }
}

const void* Source::Read(const Buffers& prepared, Range pixels, Range channels, std::byte* scratch,
                         int worker) const {
  if (!pitch_) return prepared.source;
  const int64_t stride = problem_.input_channels();
  float* const room = copy_.in(scratch, worker);
  if (prepared.source_prologue) {
    prepared.source_prologue->Run(pixels, channels, room, pitch_);
  } else {
    gemm::Pack({problem_.dtype,
                prepared.source,
                pixels.begin * stride + channels.begin,
                {pixels.size(), stride},
                {channels.size(), 1},
                twin()},
               {room, pitch_ * kStepBytes});
  }
  return Advance(room, -(pixels.begin * pitch_ + channels.begin) * kStepBytes);
}

}  // namespace jax_mkl::conv
