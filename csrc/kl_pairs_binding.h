// From tensors to the arguments of pairwise_kl and divergence_loss, for the CUDA and the CPU kernels alike.
#pragma once

#include "binding.h"
#include "kl_pairs.h"

namespace hitfast::kl {

constexpr Dtype kFloat = Dtype::kFloat32;

inline Gaussians read_gaussians(const Tensor& mean, const Tensor& logvar) {
  const int64_t count = mean.size[0], dims = mean.size[1];
  require(count * dims > 0 && count * dims < (1 << 30), "no kernel covers this many Gaussians");
  return {mean.dense<float>(kFloat, {count, dims}), logvar.dense<float>(kFloat, {count, dims}), int(count), int(dims)};
}

template <class T>
Matrix<T> read_matrix(const Tensor& matrix, Dtype dtype, const Gaussians& nodes) {
  return {matrix.strided<T>(dtype, {nodes.count, nodes.count}), matrix.stride[0], matrix.stride[1]};
}

inline float* read_summary(const Tensor& summary, const Gaussians& nodes) {
  return summary.dense<float>(kFloat, {nodes.summary_rows(), kSums});
}

inline float* read_gradient(const Tensor& gradient, const Gaussians& nodes) {
  return gradient.dense<float>(kFloat, {2, nodes.count, nodes.dims});
}

// Exports a device's four functions under its prefix.
template <class Device>
struct Exports {
  explicit Exports(const std::string& prefix) {
    Export(prefix + "pairwise_kl", pairwise);
    Export(prefix + "pairwise_kl_backward", pairwise_gradient);
    Export(prefix + "divergence_loss", divergence);
    Export(prefix + "divergence_loss_backward", divergence_gradient);
  }

  static void pairwise(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& kl) {
    const Gaussians nodes = read_gaussians(mean, logvar);
    Device::pairwise(call, nodes, kl.dense<float>(kFloat, {nodes.count, nodes.count}));
  }

  static void pairwise_gradient(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& grad_kl,
                                const Tensor& gradient) {
    const Gaussians nodes = read_gaussians(mean, logvar);
    Device::pairwise_gradient(call, nodes, read_matrix<float>(grad_kl, kFloat, nodes), read_gradient(gradient, nodes));
  }

  static void divergence(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& nested, float alpha,
                         float margin, bool push_below_alpha, const Tensor& loss, const Tensor& summary) {
    const Gaussians nodes = read_gaussians(mean, logvar);
    const Divergence rule{read_matrix<uint8_t>(nested, Dtype::kBool, nodes), alpha, margin, push_below_alpha};
    Device::divergence(call, nodes, rule, loss.dense<float>(kFloat, {}), read_summary(summary, nodes));
  }

  static void divergence_gradient(Call& call, const Tensor& mean, const Tensor& logvar, const Tensor& nested,
                                  float alpha, float margin, bool push_below_alpha, const Tensor& summary,
                                  const Tensor& grad_loss, const Tensor& gradient) {
    const Gaussians nodes = read_gaussians(mean, logvar);
    const Divergence rule{read_matrix<uint8_t>(nested, Dtype::kBool, nodes), alpha, margin, push_below_alpha};
    Device::divergence_gradient(call, nodes, rule, read_summary(summary, nodes), grad_loss.dense<float>(kFloat, {}),
                                read_gradient(gradient, nodes));
  }
};

}  // namespace hitfast::kl
