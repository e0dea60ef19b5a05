// The interpreter of fused calls for SSE2 or NEON.
#include "fused.h"

#define VECTOR_BYTES 16
#include "fused_interpreter.h"

const thunks::Interpreters thunks::interpreters_128{interpreter<float>, interpreter<double>};
