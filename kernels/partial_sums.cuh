// The second half of a reduction across blocks. Adding their partial results in a fixed order, rather than with
// atomics, is what makes a gradient repeat bit for bit.
#pragma once

#include "device.cuh"
#include "launch.cuh"

namespace hitfast {

struct StoreDense {
  void* data;
  Dtype dtype;

  __device__ void operator()(int64_t index, float value) const { store_float(data, dtype, index, value); }
};

template <class Store>
__global__ void sum_partials_kernel(const float* __restrict__ partials, int parts, int64_t count, Store store) {
  float* sums = shared_memory<float>();
  const int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  float sum = 0.f;
  if (index < count) {
#pragma unroll 8
    for (int part = threadIdx.y; part < parts; part += blockDim.y) sum += partials[part * count + index];
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || index >= count) return;
  for (unsigned row = 1; row < blockDim.y; ++row) sum += sums[row * blockDim.x + threadIdx.x];
  store(index, sum);
}

// Calls store(i, sum of partials[:, i]) for `partials` of shape [parts, count].
template <class Store>
void sum_partials(const float* partials, int parts, int64_t count, const Store& store, Stream stream) {
  constexpr int kThreads = 256;
  const int rows = parts > 16 ? kThreads / kWarpSize : 1, columns = kThreads / rows;
  const LaunchShape shape{dim3(ceil_div<int64_t>(count, columns)), dim3(columns, rows), kThreads * sizeof(float)};
  launch(sum_partials_kernel<Store>, shape, stream, partials, parts, count, store);
}

}  // namespace hitfast
