// KL over all ordered pairs of K diagonal Gaussians: the matrix itself, and HIT's divergence loss on it.
#pragma once

#include <algorithm>

#include "common.h"

namespace hitfast::kl {

constexpr int kTile = 64;  // nodes along each side of a block's tile of pairs

struct Gaussians {
  const float *mean, *logvar;  // [count, dims], fewer than 2^30 elements
  int count, dims;

  HOST_DEVICE int tiles() const { return ceil_div(count, kTile); }
};

template <class T>
struct Matrix {  // [K, K]
  const T* data;
  int64_t row_stride, column_stride;

  HOST_DEVICE T at(int row, int column) const { return data[row * row_stride + column * column_stride]; }
};

struct Divergence {
  Matrix<uint8_t> nested;
  float alpha, margin;
  bool push_below_alpha;
};

// What the forward pass adds up for each tile and then for all of them.
// The summary that it leaves for the backward pass is [1 + tiles^2, kSums], with the totals first.
enum Sum { kPull, kPush, kNestedPairs, kApartPairs, kSlopedPairs, kSums };

// How many blocks share the partners of one tile of nodes in a backward pass: enough to fill a GPU. It depends on K
// alone, so that every device adds in the same order.
inline int gradient_splits(const Gaussians& nodes) {
  constexpr int64_t kBlocks = 512;
  const int64_t tiles = nodes.tiles();
  return int(ceil_div(tiles, std::min(tiles, ceil_div(tiles * tiles, kBlocks))));
}

struct Gradient {
  float* total;     // [2, K, D]: by mean, then by log-variance
  float* partials;  // [splits, 2, K, D]; the same memory if there is one split
};

void pairwise_forward(const Gaussians& nodes, float* kl, Stream stream);
void pairwise_backward(const Gaussians& nodes, const Matrix<float>& grad_kl, const Gradient& gradient, Stream stream);
void divergence_forward(const Gaussians& nodes, const Divergence& rule, float* loss, float* summary, Stream stream);
void divergence_backward(const Gaussians& nodes, const Divergence& rule, const float* summary, const float* grad_loss,
                         const Gradient& gradient, Stream stream);

}  // namespace hitfast::kl
