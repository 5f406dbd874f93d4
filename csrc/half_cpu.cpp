#include "half.h"

#include <algorithm>

#include "vector_width.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hitfast {
namespace {

constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
constexpr int32_t kRebias = (127 - 15) << 23, kSmallestNormalHalf = 0x400, kHalfInfinity = 0x7c00;

int32_t rounded_shift(int32_t bits, int by) { return (bits + (1 << (by - 1)) - 1 + (bits >> by & 1)) >> by; }

float from_float16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7fff, normal = (magnitude << 13) + (magnitude < kHalfInfinity ? 1 : 2) * kRebias;
  const int32_t subnormal = same_bits<int32_t>(magnitude * 0x1p-24f);
  return same_bits<float>(uint32_t(bits & 0x8000) << 16 | (magnitude < kSmallestNormalHalf ? subnormal : normal));
}

uint16_t to_float16(float value) {
  const int32_t bits = same_bits<int32_t>(value), magnitude = bits & kMagnitude;
  const int32_t normal = std::min(rounded_shift(magnitude - kRebias, 13), kHalfInfinity);
  // A float near a half counts in units of the smallest subnormal, so the addition does the rounding.
  const int32_t subnormal = same_bits<int32_t>(same_bits<float>(magnitude) + 0.5f) - same_bits<int32_t>(0.5f);
  const int32_t finite = magnitude < kRebias + (kSmallestNormalHalf << 13) ? subnormal : normal;
  return (bits >> 16 & 0x8000) | finite | (magnitude > kInfinity ? 0x200 : 0);
}

uint16_t to_bfloat16(float value) {
  const int32_t bits = same_bits<int32_t>(value), magnitude = bits & kMagnitude;
  return (bits >> 16 & 0x8000) | rounded_shift(std::min(magnitude, kInfinity), 16) | (magnitude > kInfinity ? 0x40 : 0);
}

// Whole vectors of float16, where the processor converts them. Each returns how many values that was.
#ifdef __x86_64__
const bool converts_float16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx2"));  // which came after F16C

__attribute__((target("f16c"))) int widen_vectors(const uint16_t* from, float* to, int count) {
  for (int i = 0; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return count / 8 * 8;
}

__attribute__((target("f16c"))) int narrow_vectors(const float* from, uint16_t* to, int count) {
  for (int i = 0; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  return count / 8 * 8;
}
#else
constexpr bool converts_float16 = false;
int widen_vectors(const uint16_t*, float*, int) { return 0; }
int narrow_vectors(const float*, uint16_t*, int) { return 0; }
#endif

FOR_EACH_VECTOR_WIDTH void widen_bfloat16(const uint16_t* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = same_bits<float>(uint32_t(from[i]) << 16);
}

FOR_EACH_VECTOR_WIDTH void narrow_bfloat16(const float* from, uint16_t* to, int count) {
  std::transform(from, from + count, to, to_bfloat16);
}

}  // namespace

void widen(Dtype dtype, const uint16_t* from, float* to, int count) {
  if (dtype == Dtype::kBfloat16) return widen_bfloat16(from, to, count);
  for (int i = converts_float16 ? widen_vectors(from, to, count) : 0; i < count; ++i) to[i] = from_float16(from[i]);
}

void narrow(Dtype dtype, const float* from, uint16_t* to, int count) {
  if (dtype == Dtype::kBfloat16) return narrow_bfloat16(from, to, count);
  for (int i = converts_float16 ? narrow_vectors(from, to, count) : 0; i < count; ++i) to[i] = to_float16(from[i]);
}

}  // namespace hitfast
