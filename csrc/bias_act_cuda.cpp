// Binds kernels/bias_act.cu. Images arrive as [N, C, H, W] with adjacent channels, and may be slices of larger ones.
#include "bias_act.h"

#include <algorithm>
#include <climits>

#include "binding.h"

namespace hitfast::bias_act {
namespace {

int block_bits(int block) {
  require(block == 1 || block == 2 || block == 4, "a block has a side of 1, 2 or 4");
  return block / 2;
}

Blocks read_image(const Tensor& t, const Params& p, int halo, int block) {
  const int height = p.y.size + 2 * halo, width = p.x.size + 2 * halo;
  require(t && height % block == 0 && width % block == 0, "an image is not a whole number of blocks");
  const int aligned = p.vector == 3 ? 1 : p.vector;
  void* data = t.strided(p.dtype, {p.samples, p.channels * block * block, height / block, width / block},
                         aligned * element_size(p.dtype));
  require(t.size[1] == 1 || t.stride[1] == 1, "an image is not channels-last");
  require((t.stride[0] | t.stride[2] | t.stride[3]) % aligned == 0, "an image's pixels are not aligned");
  require(std::max(t.stride[2], t.stride[3]) <= INT_MAX, "an image has its pixels too far apart");
  return {data, t.stride[0], int(t.stride[2]), int(t.stride[3]), block_bits(block), p.channels};
}

Params read_params(const Tensor& plain, const Tensor& padded, const Tensor& signs, float slope, int pad, int mode,
                   int plain_block, int padded_block) {
  const int bits = block_bits(plain_block);
  require(plain.ndim == 4 && plain.dtype <= Dtype::kFloat16, "bias_act takes a 4-D float32, bfloat16 or float16");
  const int64_t samples = plain.size[0], channels = plain.size[1] >> 2 * bits;
  const int64_t height = plain.size[2] << bits, width = plain.size[3] << bits;
  require(samples * channels * height * width > 0, "bias_act got an empty input");
  require(pad >= 0 && pad <= (1 << 16) && mode >= 0 && mode <= int(Padding::kCircular), "unknown padding");
  require(channels <= (1 << 16) && samples * (height + 2 * pad) * (width + 2 * pad) <= INT_MAX,
          "bias_act's input is too large");
  const Padding padding = Padding(mode);
  const bool wraps = padding == Padding::kReflect || padding == Padding::kCircular;
  require(!wraps || pad + (padding == Padding::kReflect) <= std::min(height, width), "too wide a halo");

  const int wide = 16 / element_size(plain.dtype);
  Params p{plain.dtype, int(samples), int(channels), channels == 3 ? 3 : channels % wide ? 1 : wide};
  p.y = {int(height), pad, padding}, p.x = {int(width), pad, padding};
  p.plain = read_image(plain, p, 0, plain_block), p.padded = read_image(padded, p, pad, 1 << block_bits(padded_block));
  p.slope = slope;
  require(slope == 1 || signs, "an activation needs its signs");
  p.signs = signs.dense<uint8_t>(Dtype::kUint8, {samples, height, width, p.columns()});
  return p;
}

void run_forward(Call& call, const Tensor& x, const Tensor& y, const Tensor& bias, const Tensor& signs,
                 bool signs_given, float slope, int pad, int mode, int input_block, int output_block) {
  const Params p = read_params(x, y, signs, slope, pad, mode, input_block, output_block);
  require(!bias || bias.dtype <= Dtype::kFloat16, "a bias must be float32, bfloat16 or float16");
  forward(p, {bias.strided(bias.dtype, {p.channels}), bias.dtype, bias.stride[0]}, signs_given, call.stream);
}

void run_backward(Call& call, const Tensor& grad_x, const Tensor& grad_y, const Tensor& grad_bias, const Tensor& addend,
                  const Tensor& signs, float slope, int pad, int mode, int input_block, int output_block) {
  const Params p = read_params(grad_x, grad_y, signs, slope, pad, mode, input_block, output_block);
  float* total = grad_bias.dense<float>(Dtype::kFloat32, {p.channels});
  void* workspace = total ? call.workspace(bias_gradient_workspace(p, call.stream.device)) : nullptr;
  backward(p, addend ? read_image(addend, p, 0, input_block) : Blocks{}, total, static_cast<float*>(workspace), call.stream);
}

const Export forward_export("cuda_bias_act", run_forward);
const Export backward_export("cuda_bias_act_backward", run_backward);

}  // namespace
}  // namespace hitfast::bias_act
