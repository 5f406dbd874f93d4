// The host side of every kernel: choosing its element type and starting it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "common.h"

namespace hitfast {

struct LaunchShape {
  dim3 grid, block;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // blocks along x
};

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not to be found again by the next launch
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Stream stream, const Arguments&... arguments) {
  constexpr size_t kSharedWithoutOptIn = 48 * 1024;
  check_cuda(cudaSetDevice(stream.device));
  if (shape.shared_bytes > kSharedWithoutOptIn) {
    // Always the device's limit: a smaller one could undercut a launch from another thread or a captured graph.
    const int limit = device_info(stream.device).shared_per_block;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  if (shape.cluster > 8) check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config{
      shape.grid, shape.block, shape.shared_bytes, cudaStream_t(stream.handle), &cluster, shape.cluster > 1 ? 1u : 0u};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls `body` with a value of the element type: with_element_type(dtype, [&](auto zero) { decltype(zero) ... }).
template <class Body>
void with_element_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kFloat32) body(float{});
  else if (dtype == Dtype::kBfloat16) body(__nv_bfloat16{});
  else if (dtype == Dtype::kFloat16) body(__half{});
  else throw std::invalid_argument("the kernels take float32, bfloat16 or float16");
}

}  // namespace hitfast
