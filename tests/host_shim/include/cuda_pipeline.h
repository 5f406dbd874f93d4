// Copies land only when they are waited for, so a kernel that reads too soon reads poison.
#pragma once

#include <cuda_runtime.h>

inline void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes, size_t zero_fill = 0) {
  shim::copy_async(shared, global, bytes, zero_fill);
}
inline void __pipeline_commit() { shim::commit_copies(); }
inline void __pipeline_wait_prior(size_t groups_left) { shim::wait_copies(groups_left); }
