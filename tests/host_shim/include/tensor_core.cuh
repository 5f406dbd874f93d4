// Stands in for kernels/tensor_core.cuh. The layouts are those of the PTX ISA's "Matrix Fragments for mma.m16n8k16
// with floating point type" and "Warp-level matrix load instruction: ldmatrix".
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>

namespace hitfast {

inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
inline float widen(__half value) { return __half2float(value); }

template <class T>
void mma(float (&d)[4], const uint4& a, unsigned b0, unsigned b1) {
  struct Fragments {
    float a[8], b[4];
  } mine;
  const unsigned registers[] = {a.x, a.y, a.z, a.w, b0, b1};
  T elements[12];
  std::memcpy(elements, registers, sizeof(elements));
  for (int i = 0; i < 12; ++i) (i < 8 ? mine.a[i] : mine.b[i - 8]) = widen(elements[i]);
  const unsigned char* offers = shim::exchange(&mine, sizeof(mine));

  for (int i = 0; i < 4; ++i) {
    const int row = shim::lane() / 4 + i / 2 * 8, column = shim::lane() % 4 * 2 + i % 2;
    for (int t = 0; t < 4; ++t) {
      const auto left = shim::offered_by<Fragments>(offers, row % 8 * 4 + t);
      const auto right = shim::offered_by<Fragments>(offers, column * 4 + t);
      for (int k = 0; k < 4; ++k) d[i] += left.a[k / 2 * 4 + row / 8 * 2 + k % 2] * right.b[k];
    }
  }
}

template <bool kTransposed = false>
uint4 load_matrices(const uint4* row) {
  struct Row {
    uint16_t element[8];
    uintptr_t address;
  } mine;
  mine.address = reinterpret_cast<uintptr_t>(row);
  if (mine.address % 16) shim::fault("a misaligned ldmatrix");
  std::memcpy(mine.element, row, 16);
  const unsigned char* offers = shim::exchange(&mine, sizeof(mine));

  // Slow on a GPU rather than wrong, but nothing else would notice a broken swizzle.
  for (int other = shim::lane() / 8 * 8; other < shim::lane(); ++other) {
    const uintptr_t address = shim::offered_by<Row>(offers, other).address;
    if (address != mine.address && address % 128 == mine.address % 128) shim::fault("a bank conflict in ldmatrix");
  }

  const int g = shim::lane() / 4, t = shim::lane() % 4;
  const auto element = [&](int matrix, int r, int c) -> unsigned {
    return shim::offered_by<Row>(offers, 8 * matrix + (kTransposed ? c : r)).element[kTransposed ? r : c];
  };
  const auto pair = [&](int matrix) { return element(matrix, g, 2 * t) | element(matrix, g, 2 * t + 1) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline void copy_or_zero_async(uint4* shared, const uint4* global, bool exists) {
  __pipeline_memcpy_async(shared, global, 16, exists ? 0 : 16);
}

}  // namespace hitfast
