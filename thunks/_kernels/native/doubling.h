// The iterations of linalg/_doubling.py, step for step.
#pragma once

#include "dense.h"

namespace thunks {

template <class T> Real<T> squared_norm(const Matrix<T>& a) {
  auto parts = reinterpret_cast<const Real<T>*>(a.data);
  Real<T> sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index i = 0; i < a.size() * (1 + is_complex<T>); ++i) sum += parts[i] * parts[i];
  return sum;
}

// The number of steps, or -1 for a failure.
template <class Step, class Error> int converge(Step step, Error error, int limit) {
  for (int count = 0;; ++count, step()) {
    auto size = error();
    if (size <= epsilon<decltype(size)>) return count;
    if (!(size * std::sqrt(epsilon<decltype(size)>) < 1) || count >= limit) return -1;
  }
}

// The ratios P and Q, which each use squares. Q is P if `twin` is 'N', and Pᴴ if it is 'C'.
template <class T> struct Ratios {
  Dense<T> p, q;
  char twin;

  void square() {
    p = p * p;
    if (!twin) q = q * q;
  }

  int steps(int limit) {
    auto error = [&] {
      const Matrix<T>& other = twin ? p : q;
      return std::sqrt(squared_norm(p) * squared_norm(other) / std::sqrt(Real<T>(p.rows) * other.rows));
    };
    return converge([&] { square(); }, error, limit);
  }

  // Σ Pᵏ C Qᵏ.
  Dense<T> sum(Dense<T> x, int steps) {
    for (int count = 1;; ++count, square()) {
      multiply(p * x, twin ? p : q, true, x, twin == 'C');
      if (count >= steps) return x;
    }
  }
};

// F C G / total, with which the series of a continuous equation starts.
template <class T>
Dense<T> first_term(const Matrix<T>& f, const Matrix<T>& c, const Matrix<T>& g, char twin, T total) {
  Dense<T> x(c.rows, c.cols);
  multiply(f * c, g, false, x, twin == 'C');
  return each([=](T z) { return z / total; }, x);
}

}  // namespace thunks
