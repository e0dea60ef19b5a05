// The small kernels for AVX2. The shared headers come first, so that their inline functions, of
// which the linker keeps any one copy, run on every processor.
#include "small.h"

#ifndef __x86_64__
const thunks::SmallKernel* const thunks::kernels_256 = nullptr;
#else

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VECTOR_BYTES 32
#include "lanes_kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const thunks::SmallKernel* const thunks::kernels_256 = table;
#endif
