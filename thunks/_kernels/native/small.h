// Kernels for small real matrices, on which LAPACK would spend its time in calls. Each stands in for
// the kernel of its name, with the same operands and results. lanes.h says how they are written.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "kernel.h"

namespace thunks {

constexpr int largest_side = 64, most_entries = largest_side * largest_side;

// The operands and results of a call, with the whole batch.
struct Arguments {
  static constexpr int most = 4;

  struct Buffer {
    char* data;
    int rows, cols;
    Index step;                // bytes from one element to the next, or 0 if all share it
    const std::int64_t* dims;  // null, unless it is shared along only some axes
  };

  Buffer operands[most], results[most];
  int operand_count, itemsize;
  std::array<bool, most> flags;
  int rank;
  const std::int64_t* batch;
  Index size;

  char* address(const Buffer& b, Index element) const {
    return b.data + b.step * (b.dims ? place(b, element) : element);
  }

 private:
  Index place(const Buffer& b, Index element) const;
};

struct SmallKernel {
  using Function = void (*)(const Arguments&, Index first, Index last);

  std::string_view name;
  std::array<const char*, Arguments::most> flags;  // in the order of `Arguments::flags`
  bool (*suits)(const Arguments&);
  Function of_floats, of_doubles;
};

// The kernels for one width of vector. Each list ends with a kernel that has no name.
extern const SmallKernel *const kernels_128, *const kernels_256, *const kernels_512;

// Runs a kernel on the whole batch, with the threads that the caller may use.
void share_out(SmallKernel::Function run, const Arguments& arguments, double work);

// The kernel for the widest vectors in use, or null.
const SmallKernel* small_kernel(std::string_view name);

// This thread's memory for a group of matrices. Its stack may be too small for them.
constexpr std::size_t group_bytes = 5 * (largest_side + 1) * largest_side * 64;
char* group_memory();

}  // namespace thunks
