// Chooses the width of the small kernels' vectors, and keeps their memory.
#include "small.h"

#include <atomic>
#include <memory>

namespace thunks {
namespace {

int widest() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 512 : 256;
#endif
  return 128;
}

std::atomic<int> width = widest();

}  // namespace

const SmallKernel* small_kernel(std::string_view name) {
  int bits = width;
  if (bits < 128) return nullptr;
  auto kernel = bits >= 512 ? kernels_512 : bits >= 256 ? kernels_256 : kernels_128;
  while (kernel->suits && kernel->name != name) ++kernel;
  return kernel->suits ? kernel : nullptr;
}

// The system backs only the pages that are used.
char* group_memory() {
  struct alignas(64) Block { char bytes[group_bytes]; };
  thread_local std::unique_ptr<Block> block(new Block);
  return block->bytes;
}

Index Arguments::place(const Buffer& b, Index element) const {
  Index place = 0, stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (b.dims[axis] != 1) place += element % batch[axis] * stride;
    element /= batch[axis], stride *= b.dims[axis];
  }
  return place;
}

}  // namespace thunks

// For tests: from now on, uses vectors of at most `bits`, and with 0 only LAPACK. Returns the width.
EXPORT int thunks_limit_vectors(int bits) { return thunks::width = std::min(bits, thunks::widest()); }
