#include "runtime/trial.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace jax_mkl {
namespace {

// The bits of 1, 2, -1, -2 and infinity. Bytes have only the first four.
std::array<uint32_t, 5> BitsOfNumbers(DType dtype) {
  if (dtype == DType::kF32) return {0x3f800000, 0x40000000, 0xbf800000, 0xc0000000, 0x7f800000};
  if (dtype == DType::kBF16) return {0x3f80, 0x4000, 0xbf80, 0xc000, 0x7f80};
  if (dtype == DType::kF16) return {0x3c00, 0x4000, 0xbc00, 0xc000, 0x7c00};
  return {1, 2, 0xff, 0xfe};
}

template <class Bits>
void FillWithChoices(std::byte* data, int64_t count, const std::array<uint32_t, 5>& choices,
                     std::mt19937& random) {
  uint32_t draw = 0;
  for (int64_t index = 0; index < count; ++index, draw >>= 2) {
    if (index % 16 == 0) draw = static_cast<uint32_t>(random());
    reinterpret_cast<Bits*>(data)[index] = static_cast<Bits>(choices[draw % 4]);
  }
}

float FromHalf(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? INFINITY
                     : exponent == 0 ? std::ldexp(fraction * 1.0f, -24)
                                     : std::ldexp(fraction + 1024.0f, exponent - 25);
  return bits >> 15 ? -size : size;
}

// Bytes are only ever compared for equality, so their sign does not matter.
float ValueAt(DType dtype, const std::byte* data, int64_t index) {
  if (dtype == DType::kF32) return reinterpret_cast<const float*>(data)[index];
  if (IsByte(dtype)) return std::to_integer<uint8_t>(data[index]);
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
  return dtype == DType::kF16 ? FromHalf(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

}  // namespace

std::byte* Trial::Poisoned(int64_t bytes) {
  return buffers_.emplace_back(Fenced::Beyond::kSlack, bytes).data();
}

std::byte* Trial::RandomBytes(int64_t bytes) {
  std::byte* const data = Poisoned(bytes);
  for (int64_t at = 0; at < bytes; at += 4) {
    const auto draw = static_cast<uint32_t>(random_());
    std::memcpy(data + at, &draw, std::min<int64_t>(bytes - at, 4));
  }
  return data;
}

std::byte* Trial::Numbers(DType dtype, int64_t count) {
  const int64_t size = SizeOf(dtype);
  std::byte* const data = Poisoned(count * size);
  const auto fill = size == 4   ? FillWithChoices<uint32_t>
                    : size == 2 ? FillWithChoices<uint16_t>
                                : FillWithChoices<uint8_t>;
  fill(data, count, BitsOfNumbers(dtype), random_);
  return data;
}

bool Trial::intact() const { return std::ranges::all_of(buffers_, &Fenced::intact); }

void SetToInfinity(DType dtype, std::byte* data, int64_t index) {
  static_assert(std::endian::native == std::endian::little);
  const uint32_t bits = BitsOfNumbers(dtype).back();
  std::memcpy(data + index * SizeOf(dtype), &bits, SizeOf(dtype));
}

bool Agree(DType dtype, const std::byte* found, const std::byte* expected, int64_t count,
           float tolerance) {
  if (std::memcmp(found, expected, count * SizeOf(dtype)) == 0) return true;
  for (int64_t index = 0; index < count; ++index) {
    const float got = ValueAt(dtype, found, index), wanted = ValueAt(dtype, expected, index);
    const bool close = std::abs(got - wanted) <= tolerance * std::max(std::abs(wanted), 1.0f);
    if (std::isfinite(wanted) ? !close : std::isfinite(got)) return false;
  }
  return true;
}

}  // namespace jax_mkl
