// Binds kernels/relu_pool.cu.
#include <climits>

#include "binding.h"
#include "relu_pool.h"

namespace hitfast::relu_pool {
namespace {

// Forward if there is a bias, and otherwise backward.
void run(Call& call, const Tensor& large, const Tensor& small, const Tensor& winners, const Tensor& bias) {
  require(large.ndim == 4 && small && winners, "a pool takes 4-D images");
  const int64_t n = large.size[0], c = large.size[1], h = large.size[2], w = large.size[3];
  require(n * c * h * w > 0 && n * c * h * w <= INT_MAX, "a pool's input is empty or too large");
  require(c * element_size(large.dtype) % 16 == 0, "a pool's channels must fill whole vectors");
  const auto pooled = {n, (h + 1) / 2, (w + 1) / 2, c};
  Params p{large.dtype, int(n), int(h), int(w), int(c)};
  p.large = large.channels_last().dense(p.dtype, {n, h, w, c}, 16);
  p.small = small.channels_last().dense(p.dtype, pooled, 16);
  p.winners = winners.channels_last().dense<uint8_t>(Dtype::kUint8, pooled, 8);
  if (bias) forward(p, bias.dense(p.dtype, {c}, 16), call.stream);
  else backward(p, call.stream);
}

const Export pool_export("cuda_relu_pool", run);

}  // namespace
}  // namespace hitfast::relu_pool
