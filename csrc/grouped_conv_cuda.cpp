// Binds kernels/grouped_conv.cu and kernels/grouped_conv_weights.cu. Images arrive as dense [N, H, W, C].
#include "grouped_conv.h"

#include "binding.h"

namespace hitfast::conv {
namespace {

constexpr size_t kAlignment = 16;

Shape read_shape(const Tensor& x, int group_width, int padding) {
  const int64_t samples = x.size[0], height = x.size[1], width = x.size[2], channels = x.size[3];
  require(x.dtype == Dtype::kBfloat16 || x.dtype == Dtype::kFloat16, "the grouped convolution takes bf16 or fp16");
  require(group_width == 4 || group_width == 8 || group_width == 16 || group_width == 32, "unsupported group width");
  require(channels % std::max(kStrip, group_width) == 0 && channels <= (1 << 16), "unsupported channel count");
  require(samples * height * width * channels > 0, "the grouped convolution got an empty input");
  require(std::max(samples, channels) * height * width <= INT32_MAX, "the grouped convolution's input is too large");
  require(padding >= 0 && padding <= int(Padding::kCircular), "unknown padding mode");
  require(Padding(padding) != Padding::kReflect || std::min(height, width) > 1, "one pixel cannot be reflected");
  return {int(samples), int(height), int(width), int(channels), group_width, x.dtype, Padding(padding)};
}

void* read_image(const Tensor& image, const Shape& shape) {
  return image.dense(shape.dtype, {shape.samples, shape.height, shape.width, shape.channels}, kAlignment);
}

Input read_input(const Tensor& x, const Tensor& statistics, float slope, const Shape& shape) {
  const auto* norm = statistics.dense<Statistics>(Dtype::kFloat32, {shape.samples, shape.channels, 4}, kAlignment);
  return {read_image(x, shape), norm, slope};
}

void* read_packed(const Tensor& packed, const Shape& shape) {
  return packed.dense(shape.dtype, {2, shape.channels, kTaps, shape.span() * kStrip}, kAlignment);
}

Parameter read_parameter(const Tensor& tensor, std::initializer_list<int64_t> size) {
  require(!tensor || tensor.dtype <= Dtype::kFloat16, "a parameter must be float32, bfloat16 or float16");
  Parameter parameter{tensor.strided(tensor.dtype, size), tensor.dtype, {}};
  std::copy_n(tensor.stride, 4, parameter.stride);
  return parameter;
}

Parameter read_weight(const Tensor& weight, const Shape& shape) {
  return read_parameter(weight, {shape.channels, shape.group_width, 3, 3});
}

void run_forward(Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias, int padding, const Tensor& y,
                 const Tensor& packed, const Tensor& statistics, float slope) {
  const Shape shape = read_shape(x, weight.size[1], padding);
  void* fragments = read_packed(packed, shape);
  pack_weights(shape, read_weight(weight, shape), fragments, call.stream);
  forward(shape, read_input(x, statistics, slope, shape), fragments, read_parameter(bias, {shape.channels}),
          read_image(y, shape), call.stream);
}

// With statistics, grad_x is the gradient of what was convolved: the activated norm of x.
void run_backward(Call& call, const Tensor& x, const Tensor& grad_y, const Tensor& packed, int group_width, int padding,
                  const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias, const Tensor& statistics,
                  float slope) {
  const Shape shape = read_shape(x, group_width, padding);
  const void* upstream = read_image(grad_y, shape);
  if (grad_weight || grad_bias) {
    void* workspace = call.workspace(parameter_gradients_workspace(shape, call.stream.device));
    parameter_gradients(shape, read_input(x, statistics, slope, shape), upstream, read_weight(grad_weight, shape),
                        read_parameter(grad_bias, {shape.channels}), workspace, call.stream);
  }
  // Last, so that the next layer's backward finds it in the cache.
  if (grad_x) input_gradient(shape, upstream, read_packed(packed, shape), read_image(grad_x, shape), call.stream);
}

const Export forward_export("cuda_grouped_conv2d", run_forward);
const Export backward_export("cuda_grouped_conv2d_backward", run_backward);

}  // namespace
}  // namespace hitfast::conv
