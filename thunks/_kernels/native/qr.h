// What the QR factors share with their pullback.
#pragma once

#include "blas.h"

namespace thunks {

// A call's scratch memory, aligned for vectors. It starts on the stack, because for a small matrix an
// allocation takes as long as the arithmetic.
class Room {
 public:
  static constexpr std::size_t alignment = 32;
  explicit Room(Call& call) : call_(call) {}

  template <class T> T* take(Index count) {
    std::size_t bytes = aligned(count * sizeof(T));
    if (used_ + bytes > sizeof stack_)
      return reinterpret_cast<T*>(aligned(std::uintptr_t(call_.scratch<char>(bytes + alignment))));
    used_ += bytes;
    return reinterpret_cast<T*>(stack_ + used_ - bytes);
  }

  template <class T> Matrix<T> matrix(int rows, int cols) { return {take<T>(Index(rows) * cols), rows, cols}; }

 private:
  static std::uintptr_t aligned(std::uintptr_t n) { return (n + alignment - 1) / alignment * alignment; }

  Call& call_;
  std::size_t used_ = 0;
  alignas(alignment) char stack_[8192];
};

// LAPACK's reflectors and R for `a`, packed in `qr` by columns.
template <class T> void householder(Room& room, Matrix<T> a, Matrix<T> qr, T* tau);

// Within a factor of √2 of the absolute value, and cheaper.
template <class T> Real<T> magnitude(T x) {
  if constexpr (!is_complex<T>) return std::abs(x);
  else return std::max(std::abs(std::real(x)), std::abs(std::imag(x)));
}

template <class T> bool are_zero(const T* x, Index count) {
  Real<T> sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < count; ++i) sum += std::abs(std::real(x[i])) + std::abs(std::imag(x[i]));
  return sum == 0;
}

// Nothing is divided by the last pivot of a real matrix that is not tall, so it may be zero.
template <class T> int pivots_that_matter(int m, int n) { return m > n ? n : m - !is_complex<T>; }

}  // namespace thunks
