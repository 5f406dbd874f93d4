// KL(N_1 || N_2) between diagonal Gaussians whose four parameters broadcast to [A, B, D], summed over D.
#pragma once

#include <algorithm>

#include "common.h"

namespace hitfast::gaussian {

constexpr int kAxes = 3;
enum Parameter { kMean1, kLogvar1, kMean2, kLogvar2, kParameters };

struct Operand {
  const void* data;
  Dtype dtype;
  int64_t stride[kAxes];  // 0 along an axis that is broadcast
};

struct Problem {
  Operand parameter[kParameters];
  int64_t size[kAxes];
};

// One parameter's gradient, in that parameter's own shape: the broadcast axes are summed inside the kernel.
struct Gradient {
  void* data = nullptr;  // dense; null if not wanted
  Dtype dtype = Dtype::kFloat32;
  int64_t size[kAxes] = {};
  int parts = 1, split_axis = 0;  // threads that share one element's sum, and the axis along which they take turns
  float* partials = nullptr;      // [parts, elements], if there is more than one part

  HOST_DEVICE int64_t elements() const { return size[0] * size[1] * size[2]; }

  // Shares out long sums where there are too few elements to occupy the device.
  void plan(const Problem& problem) {
    constexpr int64_t kThreadsWanted = 1 << 16, kShortestSum = 32;
    const auto summed = [&](int axis) { return problem.size[axis] / size[axis]; };
    for (int axis = 1; axis < kAxes; ++axis) split_axis = summed(axis) > summed(split_axis) ? axis : split_axis;
    parts = int(std::max<int64_t>(1, std::min(summed(split_axis) / kShortestSum, kThreadsWanted / elements())));
  }
};

struct Gradients {
  Gradient of[kParameters];
};

void forward(const Problem& problem, float* kl, Stream stream);  // kl: [A, B]
void backward(const Problem& problem, const Operand& grad_kl, const Gradients& gradients, Stream stream);

}  // namespace hitfast::gaussian
