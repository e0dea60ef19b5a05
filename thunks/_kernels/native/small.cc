// Chooses the width of the small kernels' vectors, shares out their work and keeps their memory.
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

// A solve with too many right-hand sides is cut into slices of them, which are the rows of its last
// operand and of its result.
void share_out(SmallKernel::Function run, const Arguments& arguments, double work) {
  Index size = arguments.size, rows = arguments.results[0].rows, cols = arguments.results[0].cols;
  bool fits = rows * cols <= most_entries;
  if (fits && (size == 1 || threads_for(work) == 1)) return run(arguments, 0, size);
  Index slice = fits ? rows : most_entries / cols / 16 * 16, slices = (rows - 1) / slice + 1;
  Index grain = size < 64 ? 1 : 16;  // whole groups, unless that would leave threads idle
  Index units = (size + grain - 1) / grain, chunks = std::min<Index>(units, 8 * threads_for(work));
  parallel_for(chunks * slices, work, [&](Index task) {
    Index i = task / slices, top = task % slices * slice;
    Arguments part = arguments;
    if (!fits)
      for (auto b : {&part.operands[part.operand_count - 1], &part.results[0]})
        b->data += top * b->cols * part.itemsize, b->rows = std::min<Index>(slice, rows - top);
    run(part, i * units / chunks * grain, std::min(size, (i + 1) * units / chunks * grain));
  });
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
