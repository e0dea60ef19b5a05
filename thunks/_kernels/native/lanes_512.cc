// The small kernels and the interpreter for AVX-512. The shared headers come first, so that
// their inline functions, of which the linker keeps any one copy, run on every processor.
#include "fused.h"

#ifndef __x86_64__
const thunks::SmallKernel* const thunks::kernels_512 = nullptr;
const thunks::Interpreters thunks::interpreters_512{};
#else

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,fma")
#endif

#define VECTOR_BYTES 64
#include "fused_interpreter.h"
#include "lanes_kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const thunks::SmallKernel* const thunks::kernels_512 = table;
const thunks::Interpreters thunks::interpreters_512{interpreter<float>, interpreter<double>};
#endif
