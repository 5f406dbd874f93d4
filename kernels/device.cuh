// The toolbox of every kernel: number formats, wide accesses and reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <intrinsics.cuh>
#include <type_traits>

#include "common.h"

namespace hitfast {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }

template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) return __float2bfloat16_rn(value);
  else if constexpr (std::is_same_v<T, __half>) return __float2half_rn(value);
  else return value;
}

// For small operands, whose dtype is not worth a template parameter.
__device__ __forceinline__ float load_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::kBfloat16) return to_float(static_cast<const __nv_bfloat16*>(data)[index]);
  if (dtype == Dtype::kFloat16) return to_float(static_cast<const __half*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

__device__ __forceinline__ void store_float(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kBfloat16) static_cast<__nv_bfloat16*>(data)[index] = from_float<__nv_bfloat16>(value);
  else if (dtype == Dtype::kFloat16) static_cast<__half*>(data)[index] = from_float<__half>(value);
  else static_cast<float*>(data)[index] = value;
}

// N elements that move as one access of at most 16 bytes, or one by one if N is odd.
template <class T, int N>
struct alignas(sizeof(T) * (N % 2 ? 1 : N)) Packed {
  T element[N];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
      unsigned pair;  // one instruction an element; taken singly, the upper halves cost two
      memcpy(&pair, element + i / 2 * 2, sizeof(pair));
      return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
    }
    return to_float(element[i]);
  }

  __device__ __forceinline__ static Packed of(const float (&values)[N]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < N; ++i) packed.element[i] = from_float<T>(values[i]);
    return packed;
  }
};

// Global to shared memory, complete after wait_for_copies(). cp.async moves no fewer than 4 bytes.
template <class T>
__device__ __forceinline__ void copy_async(T* shared, const T* global) {
  if constexpr (sizeof(T) >= 4) __pipeline_memcpy_async(shared, global, sizeof(T));
  else *shared = *global;
}

// Waits for this thread's copies only: reading another thread's also takes a barrier.
__device__ __forceinline__ void wait_for_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// Every lane gets the sum. The whole warp must call it.
template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int offset = kWarpSize / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(kWholeWarp, value, offset);
  return value;
}

// Every thread of a 1-D block of whole warps gets the sum. `scratch` is shared memory for one T a warp.
template <class T>
__device__ __forceinline__ T block_sum(T value, T* scratch) {
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) scratch[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpSize ? scratch[lane] : T(0);
  __syncthreads();  // so that the caller may reuse the scratch at once
  return warp_sum(value);
}

}  // namespace hitfast
