// Shares the batch of a fused call between threads, and chooses the width of its vectors.
#include "fused.h"

namespace thunks {

void* fused_memory(std::size_t bytes) {
  struct alignas(64) Line { char bytes[64]; };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

namespace {

// The width is that of the small kernels.
const Interpreters& interpreters() {
  const SmallKernel* first = small_kernel(kernels_128->name);
  if (!first || first == kernels_128) return interpreters_128;
  return first == kernels_256 ? interpreters_256 : interpreters_512;
}

// The operands are the constants, the code and then the program's own.
template <class T> void fused(Call& call) {
  if constexpr (is_complex<T>) raise("a fused call cannot be", "complex");
  Fused program{call, call.operand<std::int32_t>(1).data, call.flag("length"), call.flag("cells"),
                call.flag("in_lanes") != 0};
  auto run = std::is_same_v<T, float> ? interpreters().of_floats : interpreters().of_doubles;
  Index size = call.flag("size"), grain = program.in_lanes ? 64 / sizeof(T) : 1;
  double work = double(size) * call.flag("work");
  Index units = (size + grain - 1) / grain, chunks = std::min<Index>(units, 8 * threads_for(work));
  parallel_for(chunks, work, [&](Index i) {
    run(program, i * units / chunks * grain, std::min(size, (i + 1) * units / chunks * grain));
  });
}
THUNKS_KERNEL(fused);

}  // namespace
}  // namespace thunks
