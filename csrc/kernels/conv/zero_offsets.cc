#include "kernels/conv/zero_offsets.h"

namespace jax_mkl::conv {

// For each tap, a row of the block's groups and columns.
void ZeroOffsets::SumWeights(const gemm::Product& like, const Block& block, const Panels& panels) {
  const std::array start{block.groups.begin, block.columns.begin, block.taps.begin,
                         block.steps.begin};
  if (std::exchange(summed_, start) == start) return;
  const std::vector<uint32_t> ones(block.steps.size(), 0x01010101);
  sums_.resize(block.taps.size() * block.groups.size() * like.columns);
  uint32_t* row = sums_.data();
  for (int64_t tap = 0; tap < block.taps.size(); ++tap) {
    const gemm::Segment steps{0, tap * panels.tap_rows, block.steps.size()};
    for (int64_t group = 0; group < block.groups.size(); ++group, row += like.columns) {
      gemm::Product sums{
          1,        like.columns,  {ones.data(), 0}, {&steps, 1}, panels.OfGroup(group),
          {row, 0}, like.lookahead};
      sums.arithmetic = like.arithmetic;
      gemm::Multiply(sums);
    }
  }
}

const void* ZeroOffsets::For(const gemm::Product& product, const Problem& p, const Buffers& buffers,
                             const Block& block, const Panels& panels, int64_t group) {
  const int64_t columns = product.columns;
  const uint32_t* sums;
  int64_t stride;
  if (buffers.tap_sums) {
    // They are of all steps, so a tap's first chunk takes them.
    if (block.steps.begin > 0) return nullptr;
    stride = p.output_channels();
    sums = reinterpret_cast<const uint32_t*>(buffers.tap_sums) + block.taps.begin * stride +
           block.Group(group).Outputs(p).begin;
  } else {
    SumWeights(product, block, panels);
    stride = block.groups.size() * columns;
    sums = sums_.data() + (group - block.groups.begin) * columns;
  }
  offsets_.assign(columns, 0);
  uint32_t* const offsets = offsets_.data();
  for (const gemm::Segment& segment : product.segments) {
    const int64_t end = CeilDiv(segment.b_row + segment.steps, panels.tap_rows);
    for (int64_t tap = segment.b_row / panels.tap_rows; tap < end; ++tap) {
      for (int64_t i = 0; i < columns; ++i) offsets[i] += sums[tap * stride + i];
    }
  }
  const uint32_t factor = -uint32_t{buffers.zero};
  for (uint32_t& offset : offsets_) offset *= factor;
  return offsets;
}

}  // namespace jax_mkl::conv
