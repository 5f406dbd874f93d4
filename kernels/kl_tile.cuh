// KL(N_i || N_j) and its gradient for one 64 x 64 tile of pairs of diagonal Gaussians.
//
//   2 KL = sum_d (v_i + (m_i - m_j)^2) w_j - 1 + logvar_j - logvar_i,   v = exp(logvar), w = 1 / v
//
// The exponentials belong to nodes, not pairs, so a tile is shaped like a matrix product. It is not handed to the
// tensor cores: that needs (m_i - m_j)^2 multiplied out, which cancels once the means are far from zero.
#pragma once

#include "device.cuh"
#include "kl_pairs.h"

namespace hitfast::kl {

constexpr int kThreads = 256;
constexpr int kPatch = 4;          // a thread holds kPatch x kPatch pairs
constexpr int kPitch = kTile + 4;  // keeps 16-byte alignment and spreads the staging stores over all banks
constexpr int kValueDims = 16;     // dimensions staged at a time for values
constexpr int kGradientDims = kWarpSize;  // and for gradients, one to a lane
constexpr int kOwnedNodes = kTile / (kThreads / kWarpSize);  // nodes whose gradient one warp sums

using Patch = float[kPatch][kPatch];

struct alignas(16) Quad {
  float at[kPatch];
};

struct ValueStage {
  struct Nodes {
    Quad mean[kValueDims][kPitch / kPatch], scale[kValueDims][kPitch / kPatch], logvar[kValueDims][kPitch / kPatch];
  } side[2];
  float logvar_sum[2][kTile];
};

struct GradientStage {
  float mean[kTile][kGradientDims], scale[kTile][kGradientDims];
};

// Where this thread's patch starts within the tile.
__device__ __forceinline__ int patch_row() { return threadIdx.x / (kTile / kPatch) * kPatch; }
__device__ __forceinline__ int patch_column() { return threadIdx.x % (kTile / kPatch) * kPatch; }

struct Coordinate {
  float mean, logvar, scale;  // scale: v as the first argument, w as the second
};

// Past the last node or dimension this is N(0, 1).
__device__ __forceinline__ Coordinate load_coordinate(const Gaussians& nodes, int node, int dim, Side side) {
  const bool inside = node < nodes.count && dim < nodes.dims;
  const unsigned at = unsigned(node) * nodes.dims + dim;
  const float logvar = inside ? nodes.logvar[at] : 0.f;
  return {inside ? nodes.mean[at] : 0.f, logvar, expf(side == kFirst ? logvar : -logvar)};
}

// Both sides' loads are issued before the first is used.
__device__ __forceinline__ void stage_values(ValueStage& stage, const Gaussians& nodes, int row_tile, int column_tile,
                                             int first_dim) {
  constexpr int kPasses = kTile * kValueDims / kThreads;
  const auto dim_of = [](int i) { return int(threadIdx.x % 8 + i % 2 * 8); };
  const auto node_of = [](int i) { return int(threadIdx.x / 8 + i % kPasses / 2 * (kThreads / 8)); };
  Coordinate values[2 * kPasses];
#pragma unroll
  for (int i = 0; i < 2 * kPasses; ++i) {
    const int tile = i < kPasses ? row_tile : column_tile;
    values[i] = load_coordinate(nodes, tile * kTile + node_of(i), first_dim + dim_of(i), Side(i / kPasses));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kPasses; ++i) {
    ValueStage::Nodes& side = stage.side[i / kPasses];
    const int dim = dim_of(i), node = node_of(i);
    side.mean[dim][node / kPatch].at[node % kPatch] = values[i].mean;
    side.scale[dim][node / kPatch].at[node % kPatch] = values[i].scale;
    side.logvar[dim][node / kPatch].at[node % kPatch] = values[i].logvar;
  }
  __syncthreads();
}

// Fills each thread's patch of the tile. The stage is in use until the block's next barrier.
//
// kTermwise cancels -1 + logvar_j - logvar_i in each dimension, which keeps a KL near zero accurate, in six
// operations a term. Otherwise they are added once for the pair, and a term takes three.
template <bool kTermwise>
__device__ __forceinline__ void tile_values(Patch& kl, ValueStage& stage, const Gaussians& nodes, int row_tile,
                                            int column_tile) {
  const int row = patch_row(), column = patch_column();
  Patch sum = {};
  float logvar_sum = 0.f;
  for (int first_dim = 0; first_dim < nodes.dims; first_dim += kValueDims) {
    stage_values(stage, nodes, row_tile, column_tile, first_dim);
    const ValueStage::Nodes &first = stage.side[kFirst], &second = stage.side[kSecond];
    Patch staged = {};  // a short sum of its own rounds less
#pragma unroll 8
    for (int dim = 0; dim < kValueDims; ++dim) {
      const Quad m1 = first.mean[dim][row / kPatch], m2 = second.mean[dim][column / kPatch];
      const Quad v = first.scale[dim][row / kPatch], w = second.scale[dim][column / kPatch];
      const Quad logvar1 = first.logvar[dim][row / kPatch], logvar2 = second.logvar[dim][column / kPatch];
#pragma unroll
      for (int pair = 0; pair < kPatch * kPatch; ++pair) {
        const int i = pair / kPatch, j = pair % kPatch;
        const float gap = m1.at[i] - m2.at[j], spread = fmaf(gap, gap, v.at[i]);
        if (kTermwise) staged[i][j] += fmaf(spread, w.at[j], -1.f) + (logvar2.at[j] - logvar1.at[i]);
        else sum[i][j] = fmaf(spread, w.at[j], sum[i][j]);
      }
    }
    if (kTermwise) {
#pragma unroll
      for (int i = 0; i < kPatch * kPatch; ++i) sum[i / kPatch][i % kPatch] += staged[i / kPatch][i % kPatch];
    } else if (threadIdx.x < 2 * kTile) {
      const int node = threadIdx.x % kTile;
      float logvars = 0.f;
      for (const auto& dim : stage.side[threadIdx.x / kTile].logvar) logvars += dim[node / kPatch].at[node % kPatch];
      logvar_sum += logvars;
    }
  }
  if (!kTermwise) {
    if (threadIdx.x < 2 * kTile) stage.logvar_sum[threadIdx.x / kTile][threadIdx.x % kTile] = logvar_sum;
    __syncthreads();
  }
  const int terms = (nodes.dims + kValueDims - 1) / kValueDims * kValueDims;
#pragma unroll
  for (int pair = 0; pair < kPatch * kPatch; ++pair) {
    const int i = pair / kPatch, j = pair % kPatch;
    if (!kTermwise) sum[i][j] += stage.logvar_sum[kSecond][column + j] - stage.logvar_sum[kFirst][row + i] - terms;
    const bool same_node = row_tile == column_tile && row + i == column + j;
    kl[i][j] = same_node || sum[i][j] < 0.f ? 0.f : 0.5f * sum[i][j];
  }
}

// d loss / d KL for a tile, as [node of the other side][owned node].
using TileWeights = Quad[kTile][kPitch / kPatch];

// The part of a [2, K, D] gradient that this thread alone writes: one dimension of kOwnedNodes nodes.
struct OwnedGradient {
  Gaussians nodes;
  float* gradient;
  int tile;

  __device__ int first_node() const { return tile * kTile + threadIdx.x / kWarpSize * kOwnedNodes; }

  // Calls visit(i, the gradient of node i's mean, that of its log-variance).
  template <class Visit>
  __device__ void for_each(int dim, Visit&& visit) const {
#pragma unroll
    for (int i = 0; i < kOwnedNodes; ++i) {
      const int node = first_node() + i;
      if (node >= nodes.count || dim >= nodes.dims) continue;
      visit(i, gradient[node * nodes.dims + dim], gradient[(nodes.count + node) * nodes.dims + dim]);
    }
  }
};

// A bit for each node of the other side that has any weight with this warp's own: most pairs of a loss lie where it
// is flat.
__device__ __forceinline__ uint64_t weighted_partners(const TileWeights& weights) {
  uint64_t partners = 0;
#pragma unroll
  for (int first = 0; first < kTile; first += kWarpSize) {
    const Quad* quads = &weights[first + threadIdx.x % kWarpSize][threadIdx.x / kWarpSize * 2];
    bool any = false;
#pragma unroll
    for (int i = 0; i < kOwnedNodes; ++i) any |= quads[i / kPatch].at[i % kPatch] != 0.f;
    partners |= uint64_t(__ballot_sync(kWholeWarp, any)) << first;
  }
  return partners;
}

// Adds what one tile of pairs gives to the owned nodes, which are its kSide argument.
template <Side kSide>
__device__ __forceinline__ void add_tile_gradient(const OwnedGradient& owned, const TileWeights& weights,
                                                  GradientStage& stage, int other_tile) {
  const Gaussians& nodes = owned.nodes;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  for (int dim = lane; dim - lane < nodes.dims; dim += kGradientDims) {
    __syncthreads();
    Coordinate own[kOwnedNodes];
#pragma unroll
    for (int i = 0; i < kOwnedNodes; ++i) {
      const int node = warp * kOwnedNodes + i;
      const Coordinate other = load_coordinate(nodes, other_tile * kTile + node, dim, Side(1 - kSide));
      stage.mean[node][lane] = other.mean;
      stage.scale[node][lane] = other.scale;
      own[i] = load_coordinate(nodes, owned.first_node() + i, dim, kSide);
    }
    __syncthreads();

    float by_mean[kOwnedNodes] = {}, by_logvar[kOwnedNodes] = {};
    for (uint64_t left = weighted_partners(weights); left; left &= left - 1) {
      const int other = __ffsll(left) - 1;
      const Quad quads[] = {weights[other][2 * warp], weights[other][2 * warp + 1]};
      const float mean = stage.mean[other][lane], scale = stage.scale[other][lane];
#pragma unroll
      for (int i = 0; i < kOwnedNodes; ++i) {
        const float weight = quads[i / kPatch].at[i % kPatch], gap = own[i].mean - mean;
        const float twice_slope = kSide == kFirst ? fmaf(own[i].scale, scale, -1.f)
                                                  : fmaf(-fmaf(gap, gap, scale), own[i].scale, 1.f);
        by_mean[i] = fmaf(weight, kSide == kFirst ? gap * scale : gap, by_mean[i]);
        by_logvar[i] = fmaf(weight, twice_slope, by_logvar[i]);
      }
    }
    // Every load before any store: `+=` would wait for memory sixteen times in a row.
    owned.for_each(dim, [&](int i, float grad_mean, float grad_logvar) {
      by_mean[i] = fmaf(by_mean[i], kSide == kFirst ? 1.f : own[i].scale, grad_mean);
      by_logvar[i] = fmaf(by_logvar[i], 0.5f, grad_logvar);
    });
    owned.for_each(dim, [&](int i, float& grad_mean, float& grad_logvar) {
      grad_mean = by_mean[i];
      grad_logvar = by_logvar[i];
    });
  }
}

struct BackwardShared {
  TileWeights weights;
  union {
    ValueStage values;
    GradientStage gradients;
  } stage;
};

// The backward kernel, on a grid of (tiles, splits). A block owns one tile of nodes in one split of the
// [splits, 2, K, D] gradient and visits its share of their partners in a fixed order, so nothing is atomic.
//
// `upstream.reaches(row_tile, column_tile)` says whether a tile has any gradient, and
// `upstream.fill(patch, stage, nodes, row_tile, column_tile)` writes d loss / d KL over a patch of zeros.
template <class Upstream>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(Gaussians nodes, Upstream upstream, float* gradient) {
  auto& [weights, stage] = *shared_memory<BackwardShared>();
  const OwnedGradient owned{nodes, gradient + int64_t{2} * blockIdx.y * nodes.count * nodes.dims, int(blockIdx.x)};
  for (int dim = threadIdx.x % kWarpSize; dim < nodes.dims; dim += kGradientDims)
    owned.for_each(dim, [](int, float& grad_mean, float& grad_logvar) { grad_mean = grad_logvar = 0.f; });

  for (int other_tile = blockIdx.y; other_tile < int(gridDim.x); other_tile += gridDim.y) {
#pragma unroll 1
    for (int side = kFirst; side <= kSecond; ++side) {
      const int row_tile = side == kFirst ? owned.tile : other_tile;
      const int column_tile = side == kFirst ? other_tile : owned.tile;
      if (!upstream.reaches(row_tile, column_tile)) continue;
      Patch patch = {};
      upstream.fill(patch, stage.values, nodes, row_tile, column_tile);
      __syncthreads();
#pragma unroll
      for (int pair = 0; pair < kPatch * kPatch; ++pair) {
        const int i = pair / kPatch, j = pair % kPatch, row = patch_row() + i, column = patch_column() + j;
        const float weight = row_tile == column_tile && row == column ? 0.f : patch[i][j];
        if (side == kFirst) weights[column][row / kPatch].at[i] = weight;
        else weights[row][column / kPatch].at[j] = weight;
      }
      if (side == kFirst) add_tile_gradient<kFirst>(owned, weights, stage.gradients, other_tile);
      else add_tile_gradient<kSecond>(owned, weights, stage.gradients, other_tile);
    }
  }
}

// Calls visit(i, j, row, column) for each pair of this thread's patch that exists.
template <class Visit>
__device__ __forceinline__ void for_each_pair(const Gaussians& nodes, int row_tile, int column_tile, Visit&& visit) {
#pragma unroll
  for (int pair = 0; pair < kPatch * kPatch; ++pair) {
    const int i = pair / kPatch, j = pair % kPatch;
    const int row = row_tile * kTile + patch_row() + i, column = column_tile * kTile + patch_column() + j;
    if (row < nodes.count && column < nodes.count) visit(i, j, row, column);
  }
}

}  // namespace hitfast::kl
