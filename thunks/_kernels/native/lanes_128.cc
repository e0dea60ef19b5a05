// The small kernels and the interpreter for SSE2 or NEON, which every processor of its kind has.
#include "fused.h"

#define VECTOR_BYTES 16
#include "fused_interpreter.h"
#include "lanes_kernels.h"

const thunks::SmallKernel* const thunks::kernels_128 = table;
const thunks::Interpreters thunks::interpreters_128{interpreter<float>, interpreter<double>};
