// The small kernels for SSE2 or NEON, which every processor of its kind has.
#include "small.h"

#define VECTOR_BYTES 16
#include "lanes_kernels.h"

const thunks::SmallKernel* const thunks::kernels_128 = table;
