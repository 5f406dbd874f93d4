// The tensor-core instructions of sm_80 and up. Include with angle brackets: the host shim has its own version.
//
// Lane 4g + t of a warp holds these elements of D = A B + D, for A of 16 x 16, B of 16 x 8 and D of 16 x 8:
//   A, two to a register   x: (g, 2t..)   y: (g + 8, 2t..)   z: (g, 2t + 8..)   w: (g + 8, 2t + 8..)
//   B, two to a register   first: (2t.., g)   second: (2t + 8.., g)
//   D                      0, 1: (g, 2t..)   2, 3: (g + 8, 2t..)
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

namespace hitfast {

template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const uint4& a, unsigned b0, unsigned b1) {
#define HITFAST_MMA(type)                                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                     \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) HITFAST_MMA("f16");
  else HITFAST_MMA("bf16");
#undef HITFAST_MMA
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8m + r points at row r of matrix m, in shared memory, and
// lane 4g + t receives the elements (g, 2t..) of each matrix, or of its transpose.
template <bool kTransposed = false>
__device__ __forceinline__ uint4 load_matrices(const uint4* row) {
  uint4 out;
#define HITFAST_LDMATRIX(modifier)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"       \
               : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)                                 \
               : "r"(shared_address(row))                                                           \
               : "memory")
  if constexpr (kTransposed) HITFAST_LDMATRIX(".trans");
  else HITFAST_LDMATRIX("");
#undef HITFAST_LDMATRIX
  return out;
}

// Like copy_async, but stores zeros and reads nothing unless `exists`.
__device__ __forceinline__ void copy_or_zero_async(uint4* shared, const uint4* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(exists ? 16 : 0)
               : "memory");
}

}  // namespace hitfast
