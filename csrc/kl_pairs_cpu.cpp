// pairwise_kl and divergence_loss on the CPU, in float64. A thread takes one node against all the others, so every
// sum has one order and nothing of size K x K is stored.
#include <cmath>
#include <numeric>

#include "kl_pairs_binding.h"
#include "vector_width.h"

namespace hitfast::kl {
namespace {

constexpr int64_t kTermsPerThread = 1 << 15;  // fewer are not worth waking a thread for

// [dims, count], so that the loops over partners read whole vectors.
struct Table {
  int64_t count, dims;
  std::vector<double> mean, variance, precision, logvar_sum;

  explicit Table(const Gaussians& nodes)
      : count(nodes.count), dims(nodes.dims), mean(count * dims), variance(mean), precision(mean), logvar_sum(count) {
    for (int64_t node = 0; node < count; ++node) {
      for (int64_t dim = 0; dim < dims; ++dim) {
        const int64_t at = dim * count + node;
        const double logvar = nodes.logvar[node * dims + dim];
        mean[at] = nodes.mean[node * dims + dim], variance[at] = std::exp(logvar), precision[at] = 1 / variance[at];
        logvar_sum[node] += logvar;
      }
    }
  }

  // body(node, scratch) for each node; the scratch has room for a value for each partner.
  template <class Body>
  void for_each_node(Body body) const {
#pragma omp parallel if (count * count * dims > kTermsPerThread)
    {
      std::vector<double> scratch(count);
#pragma omp for schedule(static)
      for (int64_t node = 0; node < count; ++node) body(node, scratch.data());
    }
  }
};

// The KL between `node`, as that side's argument, and each partner.
FOR_EACH_VECTOR_WIDTH void values(const Table& t, int64_t node, Side side, double* kl) {
  const double sign = side == kFirst ? 1 : -1;
  for (int64_t j = 0; j < t.count; ++j) kl[j] = sign * (t.logvar_sum[j] - t.logvar_sum[node]) - t.dims;
  for (int64_t at = 0; at < t.dims * t.count; at += t.count) {
    const double *m = &t.mean[at], *v = &t.variance[at], *w = &t.precision[at];
    const double own_m = m[node], own_v = v[node], own_w = w[node];
#pragma omp simd
    for (int64_t j = 0; j < t.count; ++j) {
      const double squared = (own_m - m[j]) * (own_m - m[j]);
      kl[j] += side == kFirst ? (squared + own_v) * w[j] : (squared + v[j]) * own_w;
    }
  }
  for (int64_t j = 0; j < t.count; ++j) kl[j] = j == node || kl[j] < 0 ? 0 : kl[j] / 2;
}

// What those KLs, each with its weight, give to the node's own mean and log-variance.
FOR_EACH_VECTOR_WIDTH void add_gradient(const Table& t, int64_t node, Side side, const double* weight, float* gradient) {
  for (int64_t dim = 0; dim < t.dims; ++dim) {
    const double *m = &t.mean[dim * t.count], *v = &t.variance[dim * t.count], *w = &t.precision[dim * t.count];
    const double own_m = m[node], own_v = v[node], own_w = w[node];
    double by_mean = 0, by_logvar = 0;
#pragma omp simd reduction(+ : by_mean, by_logvar)
    for (int64_t j = 0; j < t.count; ++j) {
      const double gap = own_m - m[j];
      by_mean += weight[j] * gap * (side == kFirst ? w[j] : own_w);
      by_logvar += weight[j] * (side == kFirst ? own_v * w[j] - 1 : 1 - (gap * gap + v[j]) * own_w);
    }
    gradient[node * t.dims + dim] += by_mean;
    gradient[(t.count + node) * t.dims + dim] += by_logvar / 2;
  }
}

// weigh(row, column, kl) is d loss / d KL. Without `needs_kl` it is not given the KL.
template <class Weigh>
void backward(const Table& table, bool needs_kl, float* gradient, Weigh weigh) {
  std::fill_n(gradient, 2 * table.count * table.dims, 0.f);
  table.for_each_node([&](int64_t node, double* weight) {
    for (const Side side : {kFirst, kSecond}) {
      if (needs_kl) values(table, node, side, weight);
      for (int64_t j = 0; j < table.count; ++j) {
        weight[j] = side == kFirst ? weigh(node, j, weight[j]) : weigh(j, node, weight[j]);
      }
      weight[node] = 0;
      add_gradient(table, node, side, weight, gradient);
    }
  });
}

struct OnCpu {
  static void pairwise(Call&, const Gaussians& nodes, float* kl) {
    const Table table(nodes);
    table.for_each_node([&](int64_t node, double* row) {
      values(table, node, kFirst, row);
      std::copy_n(row, table.count, kl + node * table.count);
    });
  }

  static void pairwise_gradient(Call&, const Gaussians& nodes, const Matrix<float>& grad_kl, float* gradient) {
    backward(Table(nodes), false, gradient, [&](int row, int column, double) { return grad_kl.at(row, column); });
  }

  static void divergence(Call&, const Gaussians& nodes, const Divergence& rule, float* loss, float* summary) {
    const Table table(nodes);
    std::vector<double> sums(kSums * table.count);
    table.for_each_node([&](int64_t node, double* kl) {
      values(table, node, kFirst, kl);
      double own[kSums] = {};
      for (int j = 0; j < nodes.count; ++j) pair_cost(rule, kl[j], rule.nested.at(node, j), node, j).add_to(own);
      for (int sum = 0; sum < kSums; ++sum) sums[sum * table.count + node] = own[sum];
    });
    std::fill_n(summary, nodes.summary_rows() * kSums, 0.f);
    for (int sum = 0; sum < kSums; ++sum) {
      summary[sum] = std::accumulate(sums.begin() + sum * table.count, sums.begin() + (sum + 1) * table.count, 0.0);
    }
    *loss = loss_of(summary);
  }

  static void divergence_gradient(Call&, const Gaussians& nodes, const Divergence& rule, const float* summary,
                                  const float* grad_loss, float* gradient) {
    const Slopes slopes(summary, *grad_loss);
    backward(Table(nodes), true, gradient, [&](int row, int column, double kl) {
      return slopes.of(pair_cost(rule, kl, rule.nested.at(row, column), row, column));
    });
  }
};

const Exports<OnCpu> exports("cpu_");

}  // namespace
}  // namespace hitfast::kl
