#include "kl_pairs_binding.h"

namespace hitfast::kl {
namespace {

Gradient with_partials(Call& call, const Gaussians& nodes, float* total) {
  const size_t splits = gradient_splits(nodes);
  if (splits == 1) return {total, total};
  return {total, static_cast<float*>(call.workspace(splits * 2 * nodes.count * nodes.dims * sizeof(float)))};
}

struct OnGpu {
  static void pairwise(Call& call, const Gaussians& nodes, float* kl) { pairwise_forward(nodes, kl, call.stream); }

  static void pairwise_gradient(Call& call, const Gaussians& nodes, const Matrix<float>& grad_kl, float* gradient) {
    pairwise_backward(nodes, grad_kl, with_partials(call, nodes, gradient), call.stream);
  }

  static void divergence(Call& call, const Gaussians& nodes, const Divergence& rule, float* loss, float* summary) {
    divergence_forward(nodes, rule, loss, summary, call.stream);
  }

  static void divergence_gradient(Call& call, const Gaussians& nodes, const Divergence& rule, const float* summary,
                                  const float* grad_loss, float* gradient) {
    divergence_backward(nodes, rule, summary, grad_loss, with_partials(call, nodes, gradient), call.stream);
  }
};

const Exports<OnGpu> exports("cuda_");

}  // namespace
}  // namespace hitfast::kl
