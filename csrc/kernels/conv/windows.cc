#include "kernels/conv/windows.h"

#include <numeric>

namespace jax_mkl::conv {
namespace {

using Span = Windows::Span;

// The positions from `phase` on, a spread apart, have the same taps but for the input's ends.
void AddSpans(const Axis& axis, int64_t phase, int64_t tap_step, int64_t gap,
              std::vector<Span>& spans) {
  const auto reach = [&](int64_t tap) { return phase + tap * axis.dilation - axis.padding; };
  int64_t first_tap = 0;
  while (first_tap < tap_step && reach(first_tap) % axis.spread != 0) ++first_tap;
  const int64_t taps =
      first_tap < tap_step ? CountBelow(axis.taps, first_tap, tap_step, axis.taps) : 0;
  const int64_t positions = CeilDiv(axis.output - phase, axis.spread);
  for (int64_t at = 0, count; at < positions; at += count) {
    const int64_t start = reach(first_tap) / axis.spread + at * axis.stride;
    const Range inside{CountBelow(0, start, gap, taps), CountBelow(axis.input, start, gap, taps)};
    // The span ends when a tap enters the input, or when one leaves it.
    count = positions - at;
    for (const auto [tap, edge] : {Range{inside.begin, 0}, Range{inside.end, axis.input}}) {
      if (tap > 0) count = CountBelow(edge, start + (tap - 1) * gap, axis.stride, count);
    }
    const bool reads = inside.size() > 0;
    spans.push_back({phase + at * axis.spread, count, first_tap + inside.begin * tap_step,
                     inside.size(), reads * (start + inside.begin * gap), reads * axis.stride});
  }
}

// The span that has a position, and what the position's first tap reads.
std::pair<const Span*, int64_t> Locate(const std::vector<Span>& spans, int64_t spread, int64_t at) {
  for (const Span* span = spans.data();; ++span) {
    const int64_t distance = at - span->first;
    if (distance < 0 || distance >= span->count * spread || distance % spread != 0) continue;
    return {span, span->source + distance / spread * span->source_step};
  }
}

}  // namespace

Windows::Windows(const Problem& p)
    : problem_(p),
      block_(p.block ? p.block : std::max<int64_t>(p.groups * p.steps(), 1)),
      image_stride_(CeilDiv(p.groups * p.steps(), block_) * p.input_pixels()) {
  for (int i = 0; i < 3; ++i) {
    const Axis& axis = p.axes[i];
    const int64_t common = std::gcd(axis.spread, axis.dilation);
    tap_step_[i] = axis.spread / common;
    gap_[i] = axis.dilation / common;
    for (int64_t phase = 0; phase < std::min(axis.spread, axis.output); ++phase) {
      AddSpans(axis, phase, tap_step_[i], gap_[i], spans_[i]);
    }
    double reads = 0;
    for (const Span& span : spans_[i]) reads += 1.0 * span.count * span.taps;
    inside_ *= reads / axis.output / axis.taps;
  }
}

void Windows::Sort(Range pixels, Sorted& sorted) const {
  sorted.classes.clear();
  sorted.places.resize(pixels.size());
  sorted.sources.resize(pixels.size());
  if (problem_.pointwise() && image_stride_ == problem_.input_pixels()) {
    std::iota(sorted.places.begin(), sorted.places.end(), 0);
    std::iota(sorted.sources.begin(), sorted.sources.end(), pixels.begin);
    sorted.classes.push_back({{&spans_[0][0], &spans_[1][0], &spans_[2][0]}, {0, pixels.size()}});
    return;
  }

  const auto& [depth, height, width] = problem_.axes;
  struct Line {
    const Span *depth, *height;
    int64_t place, source;
  };
  std::vector<Line> lines;
  for (int64_t line = pixels.begin / width.output; line * width.output < pixels.end; ++line) {
    const int64_t plane = line / height.output, image = plane / depth.output;
    const auto [d, z] = Locate(spans_[0], depth.spread, plane % depth.output);
    const auto [h, y] = Locate(spans_[1], height.spread, line % height.output);
    lines.push_back({d, h, line * width.output - pixels.begin,
                     image * image_stride_ + (z * height.input + y) * width.input});
  }

  int64_t row = 0;
  for (auto first = lines.begin(); first != lines.end();) {
    const auto end = std::stable_partition(first, lines.end(), [like = *first](const Line& line) {
      return line.depth == like.depth && line.height == like.height;
    });
    for (const Span& span : spans_[2]) {
      const int64_t first_row = row, spread = width.spread, step = span.source_step;
      for (const Line& line : std::span(first, end)) {
        const int64_t place = line.place + span.first, source = line.source + span.source;
        const int64_t last = CountBelow(pixels.size(), place, spread, span.count);
        for (int64_t i = CountBelow(0, place, spread, span.count); i < last; ++i, ++row) {
          sorted.places[row] = place + i * spread;
          sorted.sources[row] = source + i * step;
        }
      }
      if (row == first_row) continue;
      sorted.classes.push_back({{first->depth, first->height, &span}, {first_row, row}});
    }
    first = end;
  }
}

void Windows::FindSegments(const Class& some, const Block& block, int64_t tap_rows,
                           std::vector<gemm::Segment>& segments) const {
  const auto& [depth, height, width] = problem_.axes;
  const auto [d, h, w] = some.spans;
  const int64_t first_step = StepOffset(block.steps.begin), next_block = StepOffset(block_);
  segments.clear();
  const auto add_tap = [&](int64_t pixel, int64_t tap) {
    gemm::Segment next{pixel * pixel_bytes() + first_step, (tap - block.taps.begin) * tap_rows, 0};
    for (int64_t left = block.steps.size(); left > 0; left -= block_) {
      next.steps = std::min(left, block_);
      gemm::Append(segments, next, gemm::kStepBytes);
      next.a_offset += next_block;
      next.b_row += block_;
    }
  };
  for (int64_t i = 0; i < d->taps; ++i) {
    for (int64_t j = 0; j < h->taps; ++j) {
      const int64_t tap_line =
          (d->first_tap + i * tap_step_[0]) * height.taps + h->first_tap + j * tap_step_[1];
      const int64_t tap = tap_line * width.taps + w->first_tap;
      const int64_t pixel = (i * gap_[0] * height.input + j * gap_[1]) * width.input;
      const int64_t end = CountBelow(block.taps.end, tap, tap_step_[2], w->taps);
      for (int64_t k = CountBelow(block.taps.begin, tap, tap_step_[2], w->taps); k < end; ++k) {
        add_tap(pixel + k * gap_[2], tap + k * tap_step_[2]);
      }
    }
  }
}

// The last pixel of the input that an output pixel's window reaches.
int64_t Windows::Frontier(int64_t pixel) const {
  int64_t position = 0, scale = 1;
  for (int i = 2; i >= 0; --i) {
    const Axis& axis = problem_.axes[i];
    const int64_t last = pixel % axis.output * axis.stride + axis.extent() - 1 - axis.padding;
    position += std::clamp<int64_t>(last / axis.spread, 0, axis.input - 1) * scale;
    pixel /= axis.output;
    scale *= axis.input;
  }
  return position + pixel * scale;
}

void Windows::Fetch(Range pixels, const void* input, int64_t pixel_bytes, Range bytes,
                    gemm::Lookahead& lookahead) const {
  pixels.end = std::min(pixels.end, problem_.pixels());
  if (problem_.block || pixels.size() <= 0) return;
  const auto add = [&](int64_t first, int64_t count, int64_t stride) {
    lookahead.Add(input, first * pixel_bytes + bytes.begin, bytes.size(), count,
                  stride * pixel_bytes);
  };
  const Axis& width = problem_.axes[2];
  if (problem_.taps() > 1 || width.stride == 1) {
    const int64_t first = pixels.begin ? Frontier(pixels.begin - 1) + 1 : 0;
    return add(first, Frontier(pixels.end - 1) + 1 - first, 1);
  }
  // One tap with a stride leaves most of the input unread.
  for (int64_t at = pixels.begin, count; at < pixels.end; at += count) {
    count = std::min(width.output - at % width.output, pixels.end - at);
    add(Frontier(at), count, std::min(width.stride, width.input));
  }
}

}  // namespace jax_mkl::conv
