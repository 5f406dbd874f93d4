// What the statically linked CUDA runtime says about the driver and the devices.
#include <map>
#include <mutex>

#include "launch.cuh"

namespace hitfast {
namespace {

__global__ void nothing() {}

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

const DeviceInfo& device_info(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto read = [device](cudaDeviceAttr attribute) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
  };
  const DeviceInfo info{10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor),
                        read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                        read(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
  return known[device] = info;
}

std::string cuda_problem(int device) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver was found";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the driver supports CUDA " + version_name(driver) + ", but the kernels were built with CUDA " +
           version_name(CUDART_VERSION) + ": update the driver, or reinstall with an older nvcc on the PATH";
  }
  try {
    const int capability = device_info(device).capability;
    if (capability < 80) return "the kernels need sm_80 or newer, and this GPU is sm_" + std::to_string(capability);
    cudaFuncAttributes attributes;
    check_cuda(cudaSetDevice(device));
    check_cuda(cudaFuncGetAttributes(&attributes, nothing));
    // Such a build would load, but without the cluster instructions that launches on this device count on.
    if (capability >= 90 && attributes.ptxVersion < 90) return "the kernels were built only for older GPUs";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

std::string cuda_build() { return "CUDA " + version_name(CUDART_VERSION) + " for " HITFAST_ARCHITECTURES; }

}  // namespace hitfast
