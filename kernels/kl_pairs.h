// KL over all ordered pairs of K diagonal Gaussians: the matrix itself, and HIT's divergence loss on it.
#pragma once

#include <math.h>

#include <algorithm>

#include "common.h"

namespace hitfast::kl {

constexpr int kTile = 64;  // nodes along each side of a block's tile of pairs

struct Gaussians {
  const float *mean, *logvar;  // [count, dims], fewer than 2^30 elements
  int count, dims;

  HOST_DEVICE int tiles() const { return ceil_div(count, kTile); }
  int64_t summary_rows() const { return 1 + int64_t(tiles()) * tiles(); }
};

enum Side { kFirst, kSecond };  // the two arguments of KL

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

struct PairCost {
  bool nested, apart;
  float cost;
  bool sloped;  // the cost rises with KL if the pair is nested, and falls if it is apart

  template <class T>
  HOST_DEVICE void add_to(T (&sums)[kSums]) const {
    sums[kPull] += nested ? cost : 0.f;
    sums[kPush] += nested ? 0.f : cost;
    sums[kNestedPairs] += nested;
    sums[kApartPairs] += apart;
    sums[kSlopedPairs] += sloped;
  }
};

// Comparisons are written so that a NaN passes through, as it does through relu.
HOST_DEVICE PairCost pair_cost(const Divergence& rule, float kl, bool nested, int row, int column) {
  const float over = kl - rule.alpha;
  const bool within_alpha = over <= 0.f;
  if (nested) return {true, false, within_alpha ? 0.f : over, !within_alpha};
  const bool flat = within_alpha && !rule.push_below_alpha, apart = row != column;
  const float short_by = rule.margin - (flat ? 0.f : over);
  const bool satisfied = short_by <= 0.f || !apart;
  return {false, apart, satisfied ? 0.f : short_by, !satisfied && !flat};
}

HOST_DEVICE float loss_of(const float* totals) {
  return totals[kPull] / fmaxf(totals[kNestedPairs], 1.f) + totals[kPush] / fmaxf(totals[kApartPairs], 1.f);
}

// d loss / d KL, times the loss's own gradient.
struct Slopes {
  float pull, push;

  HOST_DEVICE Slopes(const float* totals, float grad)
      : pull(grad / fmaxf(totals[kNestedPairs], 1.f)), push(-grad / fmaxf(totals[kApartPairs], 1.f)) {}
  HOST_DEVICE float of(PairCost pair) const { return !pair.sloped ? 0.f : pair.nested ? pull : push; }
};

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
