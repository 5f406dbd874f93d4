// Stands in for kernels/intrinsics.cuh.
#pragma once

#include <cuda_runtime.h>

namespace hitfast {

using shim::cluster_arrive;
using shim::cluster_wait;
inline void cluster_arrive_relaxed() { shim::cluster_arrive(); }

template <class T>
T* shared_memory() {
  return static_cast<T*>(shim::shared_memory());
}

template <class T>
const T* cluster_peer(const T* mine, int rank) {
  return static_cast<const T*>(shim::peer_address(mine, rank));
}

}  // namespace hitfast
