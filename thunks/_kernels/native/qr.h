// What the QR factors share with their pullback.
#pragma once

#include "blas.h"

namespace thunks {

// LAPACK's reflectors and R for `a`, packed in `qr` by columns.
template <class T> void householder(Call& call, Matrix<T> a, Matrix<T> qr, T* tau);

// Within a factor of √2 of the absolute value, and cheaper.
template <class T> Real<T> magnitude(T x) {
  return std::max(std::abs(std::real(x)), std::abs(std::imag(x)));
}

// Nothing is divided by the last pivot of a real matrix that is not tall, so it may be zero.
template <class T> int pivots_that_matter(int m, int n) { return m > n ? n : m - !is_complex<T>; }

}  // namespace thunks
