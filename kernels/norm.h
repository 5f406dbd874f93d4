// One pass of the norm family, forward or backward, and the arithmetic that its CUDA and CPU kernels share.
//
//   y = pad(activation((scale_offset + gamma) * (x - mean) * inverse_std + beta) + residual)
//
// Either direction is a reduction over each channel's pixels, a little arithmetic per channel, and a map.
#pragma once

#include <math.h>

#include "padding.h"

namespace hitfast {

// [samples, channels, height, width], by strides in elements. Of a padded tensor, the interior.
struct MapView {
  void* data = nullptr;
  int64_t sample = 0, channel = 0;
  int row = 0, pixel = 0;
  Divisor repeat;  // each of its samples serves this many of the pass's

  template <class T>
  HOST_DEVICE T* origin(int n, int c) const {
    return static_cast<T*>(data) + repeat.quotient(n) * sample + c * channel;
  }
  HOST_DEVICE int64_t offset(int h, int w) const { return int64_t(h) * row + int64_t(w) * pixel; }
};

// [samples, channels] of any float dtype. A stride of 0 shares it between samples.
struct ChannelView {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t sample = 0, channel = 0;

  HOST_DEVICE int64_t index(int n, int c) const { return n * sample + c * channel; }
};

// What forward leaves for backward, for each sample and channel.
struct alignas(16) Statistics {
  float mean, mean_low;  // their sum is the mean, to more digits than one float holds
  float inverse_std;
  float variance_gain;  // 2 d(inverse_std)/d(sum of squares), over inverse_std²
};

struct NormParams {
  bool backward, channels_last;
  Dtype dtype;
  int samples, channels, height, width;

  MapView x;
  MapView second;                                  // forward: the residual, if any. backward: the gradient of y
  MapView out;                                     // forward: y, if wanted. backward: the gradient of x
  MapView residual_grad;                           // backward, if wanted: the gradient of y with its halo folded in
  ChannelView gamma, beta, gamma_grad, beta_grad;  // each optional
  Statistics* statistics;                          // [samples, channels]

  bool per_sample, eps_outside;
  float eps, scale_offset, slope;
  float degrees_of_freedom;  // values in one statistic, less the correction
  int pad;                   // y's halo, which reflects the interior or holds zeros
  bool reflect;

  // GPU only: x and its gradient are dense and channels-last, with the pixels of each 2x2 block adjacent.
  bool in_blocks;
  ChannelView input_bias;  // with in_blocks, if any. forward: added to x. backward: its gradient
};

// A part of one reduction.
//   Forward:  Σ(x - pivot) and Σ(x - pivot)². The pivot stays near the mean, so that nothing large cancels.
//   Backward: Σg and Σg(x - mean), where g is the gradient behind the activation. The pivot stays 0, or for an
//             input bias holds Σ(x - mean).
struct alignas(16) Sums {
  float pivot, count, first, second;

  HOST_DEVICE float mean() const { return pivot + first / fmaxf(count, 1); }

  HOST_DEVICE Sums about(float new_pivot) const {
    const float shift = pivot - new_pivot, moved = first + count * shift;
    return {new_pivot, count, moved, second + shift * (first + moved)};
  }

  // The pivot for a total that begins with this part.
  template <bool kBackward>
  HOST_DEVICE Sums empty_total() const {
    return {kBackward ? 0 : mean(), 0, 0, 0};
  }

  template <bool kBackward>
  HOST_DEVICE void add(Sums part) {
    if (kBackward) pivot += part.pivot;
    else part = part.about(pivot);
    count += part.count, first += part.first, second += part.second;
  }

  HOST_DEVICE Sums times(float weight) const { return {pivot, count, first * weight, second * weight}; }
};

// The total of part(0) ... part(count - 1), in that order. The first must be among the largest.
template <bool kBackward, class Part>
HOST_DEVICE Sums add_up(int count, Part part) {
  Sums total = part(0).template empty_total<kBackward>();
#ifdef __CUDA_ARCH__
#pragma unroll 4  // left alone, nvcc unrolls until it spills
#endif
  for (int i = 0; i < count; ++i) total.add<kBackward>(part(i));
  return total;
}

HOST_DEVICE Statistics statistics_of(Sums sums, const NormParams& p) {
  sums = sums.about(sums.mean());
  const float mean_low = sums.first / sums.count, squares = sums.second - sums.first * mean_low;
  const float variance = (squares < 0 ? 0 : squares) / p.degrees_of_freedom;  // not fmaxf, which would hide a NaN
  const float deviation = sqrtf(p.eps_outside ? variance : variance + p.eps);
  const float inverse_std = 1 / (p.eps_outside ? deviation + p.eps : deviation);
  return {sums.pivot, mean_low, inverse_std, deviation == 0 ? 0 : -1 / (deviation * p.degrees_of_freedom)};
}

// One channel's map, in terms of centred = x - mean.
struct Coefficients {
  float mean, scale, shift;
  float grad_slope, grad_shift;  // backward only: what flows through the variance and the mean
};

HOST_DEVICE Coefficients coefficients_of(Statistics statistics, float gamma, float beta) {
  const float scale = gamma * statistics.inverse_std;
  return {statistics.mean, scale, beta - statistics.mean_low * scale, 0, 0};
}

// Σg(x - mean) with the mean's low digits too, times inverse_std: for one channel, the gradient of gamma.
HOST_DEVICE float standardised_sum(Sums sums, Statistics statistics) {
  return (sums.second - statistics.mean_low * sums.first) * statistics.inverse_std;
}

// `weighted` is over all the channels that share the statistics, each channel's sums times its gamma.
HOST_DEVICE void complete_for_backward(Coefficients& c, Sums weighted, Statistics statistics) {
  c.grad_slope = standardised_sum(weighted, statistics) * statistics.inverse_std * statistics.variance_gain;
  c.grad_shift = -statistics.inverse_std * weighted.first / weighted.count - statistics.mean_low * c.grad_slope;
}

// The sum of x's gradient over one channel's pixels.
HOST_DEVICE float input_bias_gradient(const Coefficients& c, Sums own) {
  return c.scale * own.first + c.grad_slope * own.pivot + c.grad_shift * own.count;
}

// `value`, scaled as the activation scales it at this input.
HOST_DEVICE float gated(float value, float preactivation, float slope) {
  return preactivation > 0 ? value : value * slope;
}

HOST_DEVICE float activated(float x, const Coefficients& c, float slope) {
  const float preactivation = (x - c.mean) * c.scale + c.shift;
  return gated(preactivation, preactivation, slope);
}

}  // namespace hitfast
