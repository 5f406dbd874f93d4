// A kernel that reverses a vector through shared memory, with a choice of the mistakes that the shim must expose.
#include "binding.h"
#include "device.cuh"
#include "launch.cuh"

namespace hitfast {
namespace {

enum Mistake {
  kNone,
  kNoWait,
  kNoBlockBarrier,
  kNoClusterBarrier,
  kEarlyExit,
  kOverrun,
  kDivergentBarrier,
  kTooShared
};
constexpr int kThreads = 64, kBlocks = 2;

__global__ void reverse_kernel(const float* in, float* out, Mistake mistake) {
  float *staged = shared_memory<float>(), *reversed = staged + kThreads;
  const int thread = threadIdx.x, index = blockIdx.x * kThreads + thread;
  copy_async(staged + thread, in + index);
  if (mistake != kNoWait) wait_for_copies();
  if (mistake == kDivergentBarrier && thread == 0) __syncwarp();
  if (mistake != kNoBlockBarrier) __syncthreads();
  reversed[thread + (mistake == kOverrun)] = staged[kThreads - 1 - thread];
  if (mistake != kNoClusterBarrier) cluster_arrive(), cluster_wait();
  out[index] = *cluster_peer(reversed + thread, kBlocks - 1 - blockIdx.x);
  if (mistake != kEarlyExit) cluster_arrive(), cluster_wait();
}

void reverse(Call& call, const Tensor& in, const Tensor& out, int mistake) {
  const size_t bytes = mistake == kTooShared ? 300 * 1024 : 2 * kThreads * sizeof(float);
  const auto data = [](const Tensor& t) { return t.dense<float>(Dtype::kFloat32, {kBlocks * kThreads}); };
  launch(reverse_kernel, {kBlocks, kThreads, bytes, kBlocks}, call.stream, data(in), data(out), Mistake(mistake));
}

const Export reverse_export("cuda_reverse", reverse);

}  // namespace
}  // namespace hitfast
