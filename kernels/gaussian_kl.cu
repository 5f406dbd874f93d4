// gaussian_kl, in one launch each way and with no tensor of the broadcast shape.
#include "gaussian_kl.h"

#include "partial_sums.cuh"

namespace hitfast::gaussian {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ float load(const Operand& operand, int64_t a, int64_t b, int64_t d) {
  return load_float(operand.data, operand.dtype, a * operand.stride[0] + b * operand.stride[1] + d * operand.stride[2]);
}

// One dimension's share of the KL.
struct Term {
  float gap, log_ratio, precision;

  __device__ Term(const Problem& problem, int64_t a, int64_t b, int64_t d) {
    const float logvar2 = load(problem.parameter[kLogvar2], a, b, d);
    gap = load(problem.parameter[kMean1], a, b, d) - load(problem.parameter[kMean2], a, b, d);
    log_ratio = load(problem.parameter[kLogvar1], a, b, d) - logvar2;
    precision = expf(-logvar2);
  }

  __device__ float value() const { return 0.5f * (expm1f(log_ratio) - log_ratio + gap * gap * precision); }

  __device__ float slope(int parameter) const {
    if (parameter == kMean1) return gap * precision;
    if (parameter == kMean2) return -gap * precision;
    const float by_logvar1 = 0.5f * expm1f(log_ratio);
    return parameter == kLogvar1 ? by_logvar1 : -by_logvar1 - 0.5f * gap * gap * precision;
  }
};

// `lanes`, a power of two up to a warp, share one KL.
__global__ void __launch_bounds__(kThreads) forward_kernel(Problem problem, int lanes, float* kl) {
  const int64_t row = int64_t(blockIdx.x) * (kThreads / lanes) + threadIdx.x / lanes;
  const int64_t a = row / problem.size[1], b = row % problem.size[1];
  const int lane = threadIdx.x % lanes;
  float sum = 0.f;
  if (a < problem.size[0]) {
    for (int64_t d = lane; d < problem.size[2]; d += lanes) sum += Term(problem, a, b, d).value();
  }
  for (int offset = lanes / 2; offset > 0; offset /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, offset);
  if (a < problem.size[0] && lane == 0) kl[row] = sum;
}

// Grid: (parts * elements, parameters). A thread sums its part of everything that one element was broadcast to.
__global__ void __launch_bounds__(kThreads, 3)
    backward_kernel(Problem problem, Operand grad_kl, const __grid_constant__ Gradients gradients) {
  const Gradient& gradient = gradients.of[blockIdx.y];
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= gradient.elements() * gradient.parts) return;

  int64_t begin[kAxes], end[kAxes], step[kAxes], rest = thread;
#pragma unroll
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    begin[axis] = rest % gradient.size[axis];
    rest /= gradient.size[axis];
    end[axis] = gradient.size[axis] == 1 ? problem.size[axis] : begin[axis] + 1;
  }
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    begin[axis] += axis == gradient.split_axis ? rest : 0;
    step[axis] = axis == gradient.split_axis ? gradient.parts : 1;
  }

  float sum = 0.f;
  for (int64_t a = begin[0]; a < end[0]; a += step[0]) {
    for (int64_t b = begin[1]; b < end[1]; b += step[1]) {
      const float weight = load(grad_kl, a, b, 0);
      for (int64_t d = begin[2]; d < end[2]; d += step[2]) sum += weight * Term(problem, a, b, d).slope(blockIdx.y);
    }
  }
  if (gradient.parts > 1) gradient.partials[thread] = sum;
  else store_float(gradient.data, gradient.dtype, thread, sum);
}

}  // namespace

void forward(const Problem& problem, float* kl, Stream stream) {
  int lanes = 1;
  while (lanes < kWarpSize && lanes < problem.size[2]) lanes *= 2;
  const int64_t blocks = ceil_div<int64_t>(problem.size[0] * problem.size[1], kThreads / lanes);
  launch(forward_kernel, {dim3(blocks), kThreads}, stream, problem, lanes, kl);
}

void backward(const Problem& problem, const Operand& grad_kl, const Gradients& gradients, Stream stream) {
  int64_t threads = 1;
  for (const Gradient& gradient : gradients.of) threads = std::max(threads, gradient.elements() * gradient.parts);
  const LaunchShape shape{dim3(ceil_div<int64_t>(threads, kThreads), kParameters), kThreads};
  launch(backward_kernel, shape, stream, problem, grad_kl, gradients);
  for (const Gradient& gradient : gradients.of) {
    if (gradient.parts == 1) continue;
    const StoreDense store{gradient.data, gradient.dtype};
    sum_partials(gradient.partials, gradient.parts, gradient.elements(), store, stream);
  }
}

}  // namespace hitfast::gaussian
