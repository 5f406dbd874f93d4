// Binds kernels/kl_pairs.cu.
#include "kl_pairs.h"

#include "binding.h"

namespace hitfast::kl {
namespace {

constexpr Dtype kFloat = Dtype::kFloat32;

Gaussians read_gaussians(const Tensor& mean, const Tensor& logvar) {
  const int64_t count = mean.size[0], dims = mean.size[1];
  require(count * dims > 0 && count * dims < (1 << 30), "no kernel covers this many Gaussians");
  return {mean.dense<float>(kFloat, {count, dims}), logvar.dense<float>(kFloat, {count, dims}), int(count), int(dims)};
}

template <class T>
Matrix<T> read_matrix(const Tensor& matrix, Dtype dtype, const Gaussians& nodes) {
  return {matrix.strided<T>(dtype, {nodes.count, nodes.count}), matrix.stride[0], matrix.stride[1]};
}

float* read_summary(const Tensor& summary, const Gaussians& nodes) {
  return summary.dense<float>(kFloat, {1 + int64_t(nodes.tiles()) * nodes.tiles(), kSums});
}

Gradient read_gradient(Call& call, const Tensor& gradient, const Gaussians& nodes) {
  float* total = gradient.dense<float>(kFloat, {2, nodes.count, nodes.dims});
  const size_t splits = gradient_splits(nodes);
  if (splits == 1) return {total, total};
  return {total, static_cast<float*>(call.workspace(splits * 2 * nodes.count * nodes.dims * sizeof(float)))};
}

void run_pairwise(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& kl) {
  const Gaussians nodes = read_gaussians(mean, logvar);
  pairwise_forward(nodes, kl.dense<float>(kFloat, {nodes.count, nodes.count}), call.stream);
}

void run_pairwise_backward(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& grad_kl,
                           const Tensor& gradient) {
  const Gaussians nodes = read_gaussians(mean, logvar);
  const Matrix<float> upstream = read_matrix<float>(grad_kl, kFloat, nodes);
  pairwise_backward(nodes, upstream, read_gradient(call, gradient, nodes), call.stream);
}

void run_divergence(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& nested, float alpha,
                    float margin, bool push_below_alpha, const Tensor& loss, const Tensor& summary) {
  const Gaussians nodes = read_gaussians(mean, logvar);
  const Divergence rule{read_matrix<uint8_t>(nested, Dtype::kBool, nodes), alpha, margin, push_below_alpha};
  divergence_forward(nodes, rule, loss.dense<float>(kFloat, {}), read_summary(summary, nodes), call.stream);
}

void run_divergence_backward(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& nested, float alpha,
                             float margin, bool push_below_alpha, const Tensor& summary, const Tensor& grad_loss,
                             const Tensor& gradient) {
  const Gaussians nodes = read_gaussians(mean, logvar);
  const Divergence rule{read_matrix<uint8_t>(nested, Dtype::kBool, nodes), alpha, margin, push_below_alpha};
  divergence_backward(nodes, rule, read_summary(summary, nodes), grad_loss.dense<float>(kFloat, {}),
                      read_gradient(call, gradient, nodes), call.stream);
}

const Export pairwise_export("cuda_pairwise_kl", run_pairwise);
const Export pairwise_backward_export("cuda_pairwise_kl_backward", run_pairwise_backward);
const Export divergence_export("cuda_divergence_loss", run_divergence);
const Export divergence_backward_export("cuda_divergence_loss_backward", run_divergence_backward);

}  // namespace
}  // namespace hitfast::kl
