// pairwise_kl and divergence_loss. The loss never stores a KL: its backward pass works out again those of the tiles
// in which the forward pass met a slope, and skips the rest.
#include "kl_tile.cuh"
#include "launch.cuh"
#include "partial_sums.cuh"

namespace hitfast::kl {
namespace {

// Grid: (column tiles, row tiles).
__global__ void __launch_bounds__(kThreads) pairwise_kernel(Gaussians nodes, float* out) {
  Patch kl;
  tile_values<true>(kl, *shared_memory<ValueStage>(), nodes, blockIdx.y, blockIdx.x);
  for_each_pair(nodes, blockIdx.y, blockIdx.x,
                [&](int i, int j, int row, int column) { out[int64_t(row) * nodes.count + column] = kl[i][j]; });
}

struct StoredUpstream {
  Matrix<float> grad_kl;

  __device__ bool reaches(int, int) const { return true; }

  __device__ void fill(Patch& weights, ValueStage&, const Gaussians& nodes, int row_tile, int column_tile) const {
    for_each_pair(nodes, row_tile, column_tile,
                  [&](int i, int j, int row, int column) { weights[i][j] = grad_kl.at(row, column); });
  }
};

// A bit for each pair of this thread's patch. Read ahead of the tile's values, and with no branch between the loads.
__device__ __forceinline__ unsigned nested_pairs(const Divergence& rule, int count, int row_tile, int column_tile) {
  unsigned bits = 0;
#pragma unroll
  for (int pair = 0; pair < kPatch * kPatch; ++pair) {
    const int row = row_tile * kTile + patch_row() + pair / kPatch;
    const int column = column_tile * kTile + patch_column() + pair % kPatch;
    bits |= unsigned(rule.nested.at(min(row, count - 1), min(column, count - 1)) != 0) << pair;
  }
  return bits;
}

struct ForwardShared {
  ValueStage stage;
  float scratch[kThreads / kWarpSize];
};

__device__ __forceinline__ void block_sums(float (&sums)[kSums], float* scratch) {
#pragma unroll
  for (float& sum : sums) sum = block_sum(sum, scratch);
}

__device__ __forceinline__ void store_sums(const float (&sums)[kSums], float* out) {
#pragma unroll
  for (int sum = 0; sum < kSums; ++sum) out[sum] = sums[sum];
}

__device__ __forceinline__ void store_loss(const float (&totals)[kSums], float* loss, float* summary) {
  store_sums(totals, summary);
  *loss = loss_of(totals);
}

__device__ __forceinline__ int64_t tile_sums_at(int row_tile, int column_tile, int tiles) {
  return (1 + int64_t(row_tile) * tiles + column_tile) * kSums;
}

// Grid: (column tiles, row tiles).
__global__ void __launch_bounds__(kThreads, 3)
    divergence_kernel(Gaussians nodes, Divergence rule, float* loss, float* summary) {
  ForwardShared& shared = *shared_memory<ForwardShared>();
  const unsigned nested = nested_pairs(rule, nodes.count, blockIdx.y, blockIdx.x);
  Patch kl;
  tile_values<false>(kl, shared.stage, nodes, blockIdx.y, blockIdx.x);
  float sums[kSums] = {};
  for_each_pair(nodes, blockIdx.y, blockIdx.x, [&](int i, int j, int row, int column) {
    pair_cost(rule, kl[i][j], nested >> (i * kPatch + j) & 1, row, column).add_to(sums);
  });
  block_sums(sums, shared.scratch);
  if (threadIdx.x > 0) return;
  store_sums(sums, summary + tile_sums_at(blockIdx.y, blockIdx.x, gridDim.x));
  if (gridDim.x == 1) store_loss(sums, loss, summary);  // a small tree needs no second launch
}

__global__ void __launch_bounds__(kThreads) divergence_total_kernel(int64_t tiles, float* loss, float* summary) {
  float sums[kSums] = {};
  for (int64_t tile = threadIdx.x; tile < tiles; tile += kThreads) {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) sums[sum] += summary[(1 + tile) * kSums + sum];
  }
  block_sums(sums, shared_memory<float>());
  if (threadIdx.x == 0) store_loss(sums, loss, summary);
}

struct DivergenceUpstream {
  Divergence rule;
  const float *summary, *grad_loss;

  __device__ bool reaches(int row_tile, int column_tile) const {
    return summary[tile_sums_at(row_tile, column_tile, gridDim.x) + kSlopedPairs] != 0.f;
  }

  __device__ void fill(Patch& weights, ValueStage& stage, const Gaussians& nodes, int row_tile, int column_tile) const {
    const unsigned nested = nested_pairs(rule, nodes.count, row_tile, column_tile);
    Patch kl;
    tile_values<false>(kl, stage, nodes, row_tile, column_tile);
    const Slopes slopes(summary, *grad_loss);
    for_each_pair(nodes, row_tile, column_tile, [&](int i, int j, int row, int column) {
      weights[i][j] = slopes.of(pair_cost(rule, kl[i][j], nested >> (i * kPatch + j) & 1, row, column));
    });
  }
};

template <class Upstream>
void backward(const Gaussians& nodes, const Upstream& upstream, const Gradient& gradient, Stream stream) {
  const int splits = gradient_splits(nodes);
  const LaunchShape shape{dim3(nodes.tiles(), splits), kThreads, sizeof(BackwardShared)};
  launch(backward_kernel<Upstream>, shape, stream, nodes, upstream, gradient.partials);
  if (splits == 1) return;
  const StoreDense store{gradient.total, Dtype::kFloat32};
  sum_partials(gradient.partials, splits, int64_t(2) * nodes.count * nodes.dims, store, stream);
}

}  // namespace

void pairwise_forward(const Gaussians& nodes, float* kl, Stream stream) {
  launch(pairwise_kernel, {dim3(nodes.tiles(), nodes.tiles()), kThreads, sizeof(ValueStage)}, stream, nodes, kl);
}

void pairwise_backward(const Gaussians& nodes, const Matrix<float>& grad_kl, const Gradient& gradient, Stream stream) {
  backward(nodes, StoredUpstream{grad_kl}, gradient, stream);
}

void divergence_forward(const Gaussians& nodes, const Divergence& rule, float* loss, float* summary, Stream stream) {
  const int64_t tiles = nodes.tiles();
  launch(divergence_kernel, {dim3(tiles, tiles), kThreads, sizeof(ForwardShared)}, stream, nodes, rule, loss, summary);
  if (tiles == 1) return;
  launch(divergence_total_kernel, {1, kThreads, sizeof(ForwardShared::scratch)}, stream, tiles * tiles, loss, summary);
}

void divergence_backward(const Gaussians& nodes, const Divergence& rule, const float* summary, const float* grad_loss,
                         const Gradient& gradient, Stream stream) {
  backward(nodes, DivergenceUpstream{rule, summary, grad_loss}, gradient, stream);
}

}  // namespace hitfast::kl
