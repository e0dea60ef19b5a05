// The interpreter of fused calls for AVX-512. lanes_512.cc says why the includes are in this order.
#include "fused.h"

#ifndef __x86_64__
const thunks::Interpreters thunks::interpreters_512{};
#else

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,fma")
#endif

#define VECTOR_BYTES 64
#include "fused_interpreter.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const thunks::Interpreters thunks::interpreters_512{interpreter<float>, interpreter<double>};
#endif
