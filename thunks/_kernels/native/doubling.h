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

// Σ Pᵏ C Qᵏ. Q is P if `twin` is 'N', and Pᴴ if it is 'C'.
template <class T> struct Series {
  Matrix<T> ps, qs;  // the first few squares, each below the last
  char twin;

  static Matrix<T> kept(Matrix<T> stack, int i) { return {&stack(Index(i) * stack.cols, 0), stack.cols, stack.cols}; }
  bool is_kept(int i) const { return i < ps.rows / ps.cols; }

  // Fills the stacks, with zeros for squares too small to count. The number of steps, or -1.
  int prepare(Dense<T> p, Dense<T> q, int limit) const {
    int i = 0;
    auto keep = [&] {
      if (is_kept(i)) copy_to(kept(ps, i), p);
      if (is_kept(i) && !twin) copy_to(kept(qs, i), q);
      ++i;
    };
    auto square = [&] {
      keep(), p = p * p;
      if (!twin) q = q * q;
    };
    auto error = [&] {
      const Matrix<T>& other = twin ? p : q;
      return std::sqrt(squared_norm(p) * squared_norm(other) / std::sqrt(Real<T>(p.rows) * other.rows));
    };
    int steps = converge(square, error, limit);
    for (keep(), p = zeros_like(p), q = zeros_like(q); is_kept(i);) keep();
    return steps;
  }

  Dense<T> sum(Dense<T> x, int steps) const {
    Dense<T> p, q;
    for (int i = 0; i < std::max(steps, 1); ++i) {
      p = is_kept(i) ? Dense<T>(kept(ps, i)) : p * p;
      if (!twin) q = is_kept(i) ? Dense<T>(kept(qs, i)) : q * q;
      multiply(p * x, twin ? p : q, true, x, twin == 'C');
    }
    return x;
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
