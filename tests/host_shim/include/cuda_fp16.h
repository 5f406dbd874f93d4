#pragma once

#include <cuda_runtime.h>

#ifdef __aarch64__
struct __half {
  __fp16 value;
};
#else
struct __half {
  _Float16 value;
};
#endif

inline float __half2float(__half half) { return half.value; }
inline __half __float2half_rn(float value) { return {decltype(__half::value)(value)}; }
