// The interpreter of fused calls for AVX2. lanes_256.cc says why the includes are in this order.
#include "fused.h"

#ifndef __x86_64__
const thunks::Interpreters thunks::interpreters_256{};
#else

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VECTOR_BYTES 32
#include "fused_interpreter.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const thunks::Interpreters thunks::interpreters_256{interpreter<float>, interpreter<double>};
#endif
