// entropy_loss on the CPU. A thread takes one target, and skips each level on which it has no descendant.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "binding.h"
#include "half.h"
#include "vector_width.h"

namespace hitfast {
namespace {

constexpr int64_t kLogitsPerThread = 1 << 13;  // fewer are not worth waking a thread for

// For x <= 0, to about an ulp, and 0 below -87. Unlike libm's, it vectorises.
float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f, kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const float shifted = x * kLog2E + kRounder, power = shifted - kRounder, rest = x - power * kLn2High - power * kLn2Low;
  float series = 1;
#pragma GCC unroll 7
  for (int term = 7; term > 0; --term) series = 1 + series * rest * (1.f / term);
  return x < -87 ? 0 : same_bits<float>(same_bits<uint32_t>(series) + (same_bits<uint32_t>(shifted) << 23));
}

// One level of one target. The rows of the logits and of the gradient are `pitch` apart.
struct Level {
  const float* logits;
  const uint8_t* below;
  float* gradient;  // null in the forward pass
  int64_t samples, classes, pitch;
  float log_floor, upstream;
};

// With no descendant, only a NaN could make the cost anything but 0.
FOR_EACH_VECTOR_WIDTH bool costs_nothing(const Level& level) {
  int found = 0;
  for (int64_t c = 0; c < level.classes; ++c) found |= level.below[c];
  for (int64_t sample = 0; sample < level.samples && !found; ++sample) {
    for (int64_t c = 0; c < level.classes; ++c) found |= std::isnan(level.logits[sample * level.pitch + c]);
  }
  return !found;
}

// The level's cost. The scratch holds 2 x samples + 1 rows of classes.
FOR_EACH_VECTOR_WIDTH double run_level(const Level level, float* scratch) {
  const int64_t classes = level.classes, count = level.samples * classes;
  float *probabilities = scratch, *logs = scratch + count, *pooled = scratch + 2 * count;
  std::fill_n(pooled, classes, 0.f);
  for (int64_t sample = 0; sample < level.samples; ++sample) {
    const float* x = level.logits + sample * level.pitch;
    float *p = probabilities + sample * classes, *log_p = logs + sample * classes;
    const float top = *std::max_element(x, x + classes);
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t c = 0; c < classes; ++c) total += p[c] = exponential(x[c] - top);
    const float share = 1 / total, log_total = std::log(total);
#pragma omp simd
    for (int64_t c = 0; c < classes; ++c) pooled[c] += p[c] *= share, log_p[c] = x[c] - top - log_total;
  }

  // The cost is Σ p (log pooled - log p), each logarithm with its floor, under which it has no derivative.
  const float floor = level.log_floor;
  for (int64_t c = 0; c < classes; ++c) pooled[c] = level.below[c] ? std::log(pooled[c] / level.samples) : 0;
  double cost = 0;
  for (int64_t sample = 0; sample < level.samples; ++sample) {
    float *p = probabilities + sample * classes, *slope = logs + sample * classes;
    double mean_slope = 0;
#pragma omp simd reduction(+ : cost, mean_slope)
    for (int64_t c = 0; c < classes; ++c) {
      const float counted = level.below[c], own = slope[c], shared = pooled[c];
      const float gap = counted * ((shared < floor ? floor : shared) - (own < floor ? floor : own));
      slope[c] = gap + counted * ((own < floor ? 1 : 0) - (shared < floor ? 1 : 0));
      cost += p[c] * gap, mean_slope += p[c] * slope[c];
    }
    for (int64_t c = 0; level.gradient && c < classes; ++c) {
      level.gradient[sample * level.pitch + c] = level.upstream * p[c] * (slope[c] - float(mean_slope));
    }
  }
  return cost;
}

// Writes the loss or, given the loss's `grad`, the gradient of the logits. `sizes` are those of the levels.
void entropy(Call&, const Tensor& logits, const Tensor& below, const Tensor& sizes, float smallest_probability,
             const Tensor& grad, const Tensor& out) {
  constexpr Dtype kFloat = Dtype::kFloat32;
  const int64_t targets = logits.size[0], samples = logits.size[1], classes = logits.size[2], levels = sizes.size[0];
  const float *x = logits.dense<float>(kFloat, {targets, samples, classes}), *upstream = grad.dense<float>(kFloat, {});
  const uint8_t* counted = below.dense<uint8_t>(Dtype::kBool, {targets, classes});
  const int64_t* size = sizes.dense<int64_t>(Dtype::kInt64, {levels});
  float* result = grad ? out.dense<float>(kFloat, {targets, samples, classes}) : out.dense<float>(kFloat, {});
  require(x && counted && size && result && levels > 0 && *std::min_element(size, size + levels) > 0 &&
              std::accumulate(size, size + levels, int64_t(0)) == classes,
          "the levels must share out the classes");

  const float log_floor = std::log(smallest_probability), weight = grad ? *upstream / (targets * samples) : 0;
  std::vector<double> costs(targets);
  const int64_t room = (2 * samples + 1) * *std::max_element(size, size + levels);
  const int64_t shares = targets * samples * classes > kLogitsPerThread ? omp_get_max_threads() : 1;
  std::vector<float> scratch(room * std::min(shares, targets));
#pragma omp parallel for schedule(static, 1) if (shares > 1)
  for (int64_t share = 0; share < shares; ++share) {
    for (int64_t target = share; target < targets; target += shares) {
      const int64_t start = target * samples * classes;
      if (grad) std::fill_n(result + start, samples * classes, 0.f);
      for (int64_t i = 0, first = 0; i < levels; first += size[i++]) {
        const uint8_t* mask = counted + target * classes + first;
        float* gradient = grad ? result + start + first : nullptr;
        const Level level{x + start + first, mask, gradient, samples, size[i], classes, log_floor, weight};
        if (!costs_nothing(level)) costs[target] += run_level(level, &scratch[share * room]);
      }
    }
  }
  if (!grad) *result = std::accumulate(costs.begin(), costs.end(), 0.0) / (targets * samples);
}

const Export entropy_export("cpu_entropy_loss", entropy);

}  // namespace
}  // namespace hitfast
