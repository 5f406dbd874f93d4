// As much of CUDA as the kernels use, for g++. Threads are fibers: see ../machine.cpp.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) alignas(bytes)
#define CUDART_VERSION 13000

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributeNonPortableClusterSizeAllowed };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
using cudaStream_t = struct Stream_st*;
struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace shim {

constexpr size_t kMaxExchange = 128;

cudaError_t run(const void* kernel, const cudaLaunchConfig_t& config, const std::function<void()>& thread);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t allow_large_clusters(const void* kernel);
[[noreturn]] void fault(const char* what);  // ends the launch with an error
int lane();
void sync_warp();
void sync_block();
void cluster_arrive();
void cluster_wait();
void* shared_memory();
const void* peer_address(const void* mine, int rank);
void copy_async(void* shared, const void* global, size_t bytes, size_t zero_fill);
void commit_copies();
void wait_copies(size_t groups_left);

// Every lane of the warp offers some bytes. Lane i's are then at i * kMaxExchange, until the caller's next exchange.
const unsigned char* exchange(const void* mine, size_t bytes);

template <class T>
T offered_by(const unsigned char* offers, int lane) {
  static_assert(sizeof(T) <= kMaxExchange);
  T value;
  std::memcpy(&value, offers + lane * kMaxExchange, sizeof(T));
  return value;
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  if (mask != 0xffffffffu) fault("the shim shuffles only whole warps");
  return offered_by<T>(exchange(&value, sizeof(T)), source);
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace shim

cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDriverGetVersion(int* version);
const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  const void* address = reinterpret_cast<const void*>(kernel);
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) return shim::allow_shared(address, value);
  return shim::allow_large_clusters(address);
}
template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel, const Arguments&... arguments) {
  return shim::run(reinterpret_cast<const void*>(kernel), *config, [&] { kernel(arguments...); });
}

inline void __syncthreads() { shim::sync_block(); }
inline void __syncwarp() { shim::sync_warp(); }
inline void __threadfence() {}
[[noreturn]] inline void __trap() { shim::fault("the kernel trapped"); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  return shim::shuffle(mask, value, source % 32);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  return shim::shuffle(mask, value, shim::lane() ^ offset);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta) {
  return shim::shuffle(mask, value, shim::lane() + delta < 32 ? shim::lane() + delta : shim::lane());
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = unsigned(vote) << shim::lane();
  for (int offset = 16; offset; offset /= 2) votes |= __shfl_xor_sync(mask, votes, offset);
  return votes;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return *address;
}
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }

using std::max;
using std::min;
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf(x) expf(x)  // glibc declares functions of these two names
#define __logf(x) logf(x)
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return shim::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return shim::bit_cast<unsigned>(value); }
