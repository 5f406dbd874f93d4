// Plain C++ that the kernels and their bindings share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace hitfast {

enum class Dtype { kFloat32, kBfloat16, kFloat16, kFloat64, kBool, kUint8, kInt32, kInt64, kOther };

constexpr int element_size(Dtype dtype) {
  constexpr int sizes[] = {4, 2, 2, 8, 1, 1, 4, 8, 1};
  return sizes[int(dtype)];
}

template <class Int>
HOST_DEVICE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

// Where a launch goes: a device index, and a cudaStream_t on that device.
struct Stream {
  int device;
  void* handle;
};

// What the choice of a launch shape may depend on.
struct DeviceInfo {
  int capability;  // 90 for sm_90
  int multiprocessors;
  int shared_per_block;  // bytes, after opting in
  int shared_per_multiprocessor;
};

// These three are in runtime.cu.
const DeviceInfo& device_info(int device);
std::string cuda_problem(int device);  // why no kernel can run on the device, or "" if they can
std::string cuda_build();              // the toolkit and architectures that were compiled

// Division by a run-time constant as a multiply and a shift (Granlund and Montgomery), exact below 2^31.
struct Divisor {
  uint32_t value = 1, multiplier = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while ((uint64_t(1) << shift) < divisor) ++shift;
    multiplier = uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1);
  }
  HOST_DEVICE int quotient(uint32_t n) const { return (uint32_t(uint64_t(n) * multiplier >> 32) + n) >> shift; }
};

}  // namespace hitfast
