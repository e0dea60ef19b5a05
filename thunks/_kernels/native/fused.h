// A list of instructions on small matrices, which runs in one call. ../fused.py writes the list.
#pragma once

#include <vector>

#include "small.h"

namespace thunks {

// In the order of `OPERATIONS` in fused.py.
enum class Operation : std::int32_t {
  load, store, copy, gather, product, solve, cholesky, kernel, select,
  add, sub, mul, div, max, min, lt, le, eq, ne, neg, abs, sqrt, log, exp, sin, cos, tanh,
};

struct Instruction {
  struct Place { std::int32_t start, down, across, rows, cols; };

  Operation operation;
  std::int32_t options[2];
  Place result, operands[3];
};

struct Fused {
  Call& call;
  const std::int32_t* code;  // the instructions, and then the tables that `gather` and `kernel` read
  int length;                // in instructions
  int cells;                 // how many entries its matrices take at once
  bool in_lanes;
};

// Runs some elements of the batch. There is one for each type and each width of vector.
struct Interpreters {
  void (*of_floats)(const Fused&, Index first, Index last);
  void (*of_doubles)(const Fused&, Index first, Index last);
};
extern const Interpreters interpreters_128, interpreters_256, interpreters_512;

// Runs one of the other kernels, which `table` describes. The entries of all its operands stand in one
// row, `step` numbers apart, and so do those of its results.
template <class T> void run_kernel(const std::int32_t* table, const T* operands, T* results, int step);

// This thread's memory, aligned for any vector.
void* fused_memory(std::size_t bytes);

}  // namespace thunks
