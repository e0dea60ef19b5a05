// The small kernels for one width of vector, and how a batch is cut into groups for them.
#pragma once

#include "lanes_cholesky.h"
#include "lanes_eigh.h"
#include "lanes_lu.h"
#include "lanes_products.h"

namespace thunks {
namespace {

Index entries(const Arguments::Buffer& b) { return Index(b.rows) * b.cols; }

bool are_small(const Arguments& arguments) {
  for (auto& b : arguments.operands)
    if (b.rows > largest_side || b.cols > largest_side) return false;
  return true;
}

// A small matrix, whose right-hand sides fit in a group's memory, or are rows that can be cut apart.
bool is_small_solve(const Arguments& arguments) {
  return arguments.operands[0].rows <= largest_side &&
         (arguments.flags[0] || entries(arguments.results[0]) <= most_entries);
}

// Where rounding decides a vector's sign, only LAPACK itself gives LAPACK's. So a few stay with it.
bool are_many_spectra(const Arguments& arguments) {
  return arguments.size >= 64 &&
         arguments.operands[0].rows <= (arguments.flags[0] ? largest_by_ql : largest_side);
}

// Lanes are used while a group's first result takes at most `most_bytes`. Beyond, a matrix fills
// vectors with its own rows and fits the cache better. That helps a product most, and a
// factorization least. A group that would be half empty goes one matrix at a time too.
template <class T, void (*of_lanes)(Group<Vector<T>>&), void (*of_one)(Group<T>&), int most_bytes>
void run(const Arguments& arguments, Index first, Index last) {
  constexpr int width = lanes<Vector<T>>;
  char* memory = group_memory();
  if (entries(arguments.results[0]) * VECTOR_BYTES <= most_bytes)
    for (; 2 * (last - first) > width; first += width) {
      Group<Vector<T>> group(arguments, first, last, memory);
      of_lanes(group);
    }
  for (; first < last; ++first) {
    Group<T> group(arguments, first, last, memory);
    of_one(group);
  }
}

#define SMALL_KERNEL(f, suits, most_kilobytes, ...)                                      \
  SmallKernel {                                                                          \
    #f, {__VA_ARGS__}, suits, run<float, f<Vector<float>>, f<float>, most_kilobytes << 10>, \
        run<double, f<Vector<double>>, f<double>, most_kilobytes << 10>                  \
  }

constexpr SmallKernel table[] = {
    SMALL_KERNEL(potrf, are_small, 128, nullptr),
    SMALL_KERNEL(potri, are_small, 32, nullptr),
    SMALL_KERNEL(potrs, is_small_solve, 8, "rows"),
    SMALL_KERNEL(potrf_pullback, are_small, 64, nullptr),
    SMALL_KERNEL(getrf, are_small, 128, nullptr),
    SMALL_KERNEL(getrs, is_small_solve, 8, "rows", "transpose"),
    SMALL_KERNEL(getri, are_small, 16, "transpose"),
    SMALL_KERNEL(getri_pullback, are_small, 4, nullptr),
    SMALL_KERNEL(trsm, is_small_solve, 8, "rows", "transpose", "lower", "unit_diagonal"),
    SMALL_KERNEL(gemm, are_small, 2, "transpose_x", "transpose_y"),
    SMALL_KERNEL(gemmt, are_small, 2, "transpose_x", "transpose_y", "lower", "strict"),
    SMALL_KERNEL(gemms, are_small, 2, "transpose_x", "transpose_y"),
    SMALL_KERNEL(heevd, are_many_spectra, 128, "vectors"),
    {},
};

}  // namespace
}  // namespace thunks
