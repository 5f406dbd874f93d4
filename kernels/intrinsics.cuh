// What g++ cannot compile. Include it with angle brackets: the host shim puts its own version first on the path.
#pragma once

#include <cuda_runtime.h>

namespace hitfast {

// The block's dynamic shared memory. Kernels declare no __shared__ variables of their own.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// Clusters exist from sm_90. Code built for older devices is never launched in one, and traps if it is.
#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The same shared variable in another block of the cluster.
template <class T>
__device__ __forceinline__ const T* cluster_peer(const T* mine, int rank) {
  return static_cast<const T*>(__cluster_map_shared_rank(mine, rank));
}
#else
__device__ __forceinline__ void cluster_arrive() { __trap(); }
__device__ __forceinline__ void cluster_arrive_relaxed() {}
__device__ __forceinline__ void cluster_wait() {}

template <class T>
__device__ __forceinline__ const T* cluster_peer(const T* mine, int) {
  return mine;
}
#endif

}  // namespace hitfast
