// From tensors to NormParams, for the CUDA and the CPU kernel alike. No pointer gets through unchecked.
#pragma once

#include <algorithm>
#include <climits>

#include "binding.h"
#include "norm.h"

namespace hitfast {

// [N, C, ...] as an image: one spatial axis is a single row, and of three, the first two must merge.
struct Image {
  int64_t height, width, row, pixel;

  explicit Image(const Tensor& t) {
    require(t.ndim >= 3 && t.ndim <= 5, "a norm's operand must have 3 to 5 axes");
    width = t.size[t.ndim - 1], pixel = t.stride[t.ndim - 1];
    height = t.ndim > 3 ? t.size[t.ndim - 2] : 1, row = t.ndim > 3 ? t.stride[t.ndim - 2] : 0;
    if (t.ndim == 5 && t.size[2] > 1) {
      require(t.stride[2] == height * row, "a norm's depth and height must be adjacent in memory");
      height *= t.size[2];
    }
    if (height == 1) row = 0;
    require(std::max({height * width, row, pixel}) <= INT_MAX / 2, "a norm's operand has too large an image");
  }
};

inline MapView map_view(const Tensor& t, const NormParams& p, int halo, bool written) {
  if (!t) return {};
  const Image image(t);
  require(t.dtype == p.dtype, "a norm's operands must share a dtype");
  require(t.size[1] == p.channels && image.height == p.height + 2 * halo && image.width == p.width + 2 * halo &&
              t.size[0] > 0 && (written ? t.size[0] == p.samples : p.samples % t.size[0] == 0),
          "a norm's operand has the wrong shape");
  require((p.channels_last ? t.stride[1] : image.pixel) == 1, "a norm's operands must share a layout");
  char* interior = static_cast<char*>(t.data) + halo * (image.row + image.pixel) * element_size(p.dtype);
  return {interior, t.stride[0], t.stride[1], int(image.row), int(image.pixel), Divisor(p.samples / t.size[0])};
}

inline ChannelView channel_view(const Tensor& t, const NormParams& p) {
  if (!t) return {};
  const bool shared = t.ndim == 1 || (t.ndim == 2 && t.size[0] == 1);
  require((shared || (t.ndim == 2 && t.size[0] == p.samples)) && t.size[t.ndim - 1] == p.channels,
          "a norm's scale or shift has the wrong shape");
  require(t.dtype <= Dtype::kFloat16, "a norm's scale or shift has the wrong dtype");
  return {t.data, t.dtype, shared ? 0 : t.stride[0], t.stride[t.ndim - 1]};
}

// Without a halo, evenly spaced pixels are one long row, which allows longer runs and wider accesses.
inline void join_rows(NormParams& p) {
  const auto views = {&p.x, &p.second, &p.out, &p.residual_grad};
  const auto even = [&](const MapView* view) { return view->row == int64_t(p.width) * view->pixel; };
  if (p.pad || !std::all_of(views.begin(), views.end(), even)) return;
  p.width *= p.height, p.height = 1;
  for (MapView* view : views) view->row = 0;
}

// The parameters of a pass over x that has this many output samples, as far as x and the statistics decide them.
inline NormParams begin_params(const Tensor& x, const Tensor& statistics, int64_t samples, bool channels_last) {
  const Image image(x);
  require(bool(statistics), "a norm needs its statistics");
  require(std::max(samples, x.size[1]) <= INT_MAX / 16, "a norm's operand has too many samples or channels");
  require(x.size[1] > 0 && image.height * image.width > 0, "a norm's operand is empty");
  NormParams p{false, channels_last, x.dtype, int(samples), int(x.size[1]), int(image.height), int(image.width)};
  p.x = map_view(x, p, 0, false);
  p.statistics = statistics.dense<Statistics>(Dtype::kFloat32, {p.samples, p.channels, 4}, alignof(Statistics));
  return p;
}

// The exported function, for either direction: it is backward if `grad` is given. `out` is y, or x's gradient.
// A `kRun` that takes `More` arguments gets the image's own rows.
template <auto kRun, class... More>
void norm(Call& call, const Tensor& x, const Tensor& gamma, const Tensor& beta, const Tensor& residual,
          const Tensor& grad, const Tensor& out, const Tensor& statistics, const Tensor& gamma_grad,
          const Tensor& beta_grad, const Tensor& residual_grad, bool channels_last, bool per_sample, float eps,
          bool eps_outside, int64_t correction, float scale_offset, float slope, int pad, bool reflect,
          More... more) {
  require(bool(out), "a norm needs its output");
  NormParams p = begin_params(x, statistics, out.size[0], channels_last);
  require(pad == 0 || (pad > 0 && std::min(p.height, p.width) >= 2 * int64_t(pad) + 2), "too wide a halo");

  p.backward = bool(grad);
  p.second = grad ? map_view(grad, p, pad, true) : map_view(residual, p, 0, false);
  p.out = map_view(out, p, grad ? 0 : pad, true);
  p.residual_grad = map_view(residual_grad, p, 0, true);
  p.gamma = channel_view(gamma, p), p.beta = channel_view(beta, p);
  for (const Tensor* written : {&gamma_grad, &beta_grad}) written->dense(written->dtype, {p.samples, p.channels});
  p.gamma_grad = channel_view(gamma_grad, p), p.beta_grad = channel_view(beta_grad, p);

  p.per_sample = per_sample, p.eps_outside = eps_outside, p.eps = eps, p.scale_offset = scale_offset, p.slope = slope;
  const int64_t values = int64_t(p.height) * p.width * (per_sample ? p.channels : 1);
  p.degrees_of_freedom = float(std::max<int64_t>(values - correction, 0));
  p.pad = pad, p.reflect = reflect;
  if (sizeof...(More) == 0) join_rows(p);
  kRun(call, p, more...);
}

}  // namespace hitfast
