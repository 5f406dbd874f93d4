// Compiles a CPU kernel, with all that it calls, for several vector widths. The loader picks the widest that runs.
#pragma once

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_VECTOR_WIDTH __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && !defined(__clang__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH __attribute__((flatten))
#endif
