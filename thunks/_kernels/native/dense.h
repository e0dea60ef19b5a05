// Matrices as values, so that a kernel made of many products reads like its mathematics.
// Each result is allocated, which suits matrices that fit in the cache.
#pragma once

#include <memory>

#include "blas.h"

namespace thunks {

template <class T> constexpr Real<T> epsilon = std::numeric_limits<Real<T>>::epsilon();
template <class T> constexpr Real<T> not_a_number = std::numeric_limits<Real<T>>::quiet_NaN();

// std::abs, but one that vectorizes for complex numbers.
template <class T> Real<T> magnitude(T x) {
  if constexpr (is_complex<T>) {
    Real<T> re = std::abs(x.real()), im = std::abs(x.imag());
    Real<T> high = re > im ? re : im, low = re > im ? im : re, ratio = low / (high == 0 ? 1 : high);
    return high * std::sqrt(1 + ratio * ratio);
  } else {
    return std::abs(x);
  }
}

template <class T> class Dense : public Matrix<T> {
 public:
  Dense() : Matrix<T>{nullptr, 0, 0} {}
  Dense(int rows, int cols) : Matrix<T>{nullptr, rows, cols}, memory_(new T[this->size()]) {
    this->data = memory_.get();
  }
  Dense(Matrix<T> a) : Dense(a.rows, a.cols) { std::copy_n(a.data, a.size(), this->data); }

  // The matrix whose entry i, counted along the rows, is f(i).
  template <class F> static Dense of(int rows, int cols, F f) {
    Dense a(rows, cols);
    T* entries = a.data;
#pragma omp simd
    for (Index i = 0; i < Index(rows) * cols; ++i) entries[i] = f(i);
    return a;
  }

 private:
  std::unique_ptr<T[]> memory_;
};

// f of the entries of equally large matrices. They are taken by reference, so they may be temporary.
template <class F, class T, class... Rest> auto each(F f, const Matrix<T>& a, const Rest&... rest) {
  return Dense<decltype(f(a[0], rest[0]...))>::of(a.rows, a.cols, [&](Index i) { return f(a[i], rest[i]...); });
}

template <class T> Dense<T> operator+(const Matrix<T>& a, const Matrix<T>& b) {
  return each([](T x, T y) { return x + y; }, a, b);
}
template <class T> Dense<T> operator-(const Matrix<T>& a, const Matrix<T>& b) {
  return each([](T x, T y) { return x - y; }, a, b);
}
template <class T> Dense<T> operator*(Real<T> k, const Matrix<T>& a) {
  return each([=](T x) { return k * x; }, a);
}
template <class T> Dense<Real<T>> magnitudes(const Matrix<T>& a) {
  return each([](T x) { return magnitude(x); }, a);
}

template <class T> Dense<T> zeros_like(const Matrix<T>& a) { return each([](T) { return T(0); }, a); }

// A + k I.
template <class T> Dense<T> shifted(Dense<T> a, Real<T> k) {
  for (int i = 0; i < a.rows; ++i) a(i, i) += k;
  return a;
}

template <class T> Dense<T> adjoint(const Matrix<T>& a) {
  Dense<T> b(a.cols, a.rows);
  for (int i = 0; i < a.rows; ++i)
    for (int j = 0; j < a.cols; ++j) b(j, i) = conjugate(a(i, j));
  return b;
}

// C = A B or A Bᴴ, plus C if it `adds`.
template <class T>
void multiply(const Matrix<T>& a, const Matrix<T>& b, bool adds, const Matrix<T>& c, bool is_adjoint = false) {
  if (c.size() * a.cols > 64)
    return Blas<T>::gemm(is_adjoint ? 'C' : 'N', 'N', c.cols, c.rows, a.cols, T(1), b.data, b.cols, a.data,
                         a.cols, T(adds), c.data, c.cols);
  for (int i = 0; i < c.rows; ++i)
    for (int j = 0; j < c.cols; ++j) {
      T sum = adds ? c(i, j) : T(0);
      for (int k = 0; k < a.cols; ++k) sum += a(i, k) * (is_adjoint ? conjugate(b(j, k)) : b(k, j));
      c(i, j) = sum;
    }
}

template <class T> Dense<T> operator*(const Matrix<T>& a, const Matrix<T>& b) {
  Dense<T> c(a.rows, b.cols);
  multiply(a, b, false, c);
  return c;
}

// C + A B.
template <class T> Dense<T> plus_product(Dense<T> c, const Matrix<T>& a, const Matrix<T>& b) {
  multiply(a, b, true, c);
  return c;
}

// The largest magnitude, or NaN.
template <class T> Real<T> largest(const Matrix<T>& a) {
  Real<T> most = 0;
  int has_nan = 0;
#pragma omp simd reduction(max : most) reduction(| : has_nan)
  for (Index i = 0; i < a.size(); ++i) {
    Real<T> size = magnitude(a[i]);
    most = size > most ? size : most, has_nan |= size != size;
  }
  return has_nan ? not_a_number<T> : most;
}

// The row of column sums of |A|, with its rows weighted by `weights` if they are given.
template <class T> Dense<Real<T>> column_sums(const Matrix<T>& a, const Real<T>* weights = nullptr) {
  auto sums = Dense<Real<T>>::of(1, a.cols, [](Index) { return 0; });
  for (int i = 0; i < a.rows; ++i) {
    Real<T> weight = weights ? weights[i] : 1;
#pragma omp simd
    for (int j = 0; j < a.cols; ++j) sums[j] += weight * magnitude(a(i, j));
  }
  return sums;
}

template <class T> Real<T> one_norm(const Matrix<T>& a) { return largest(column_sums(a)); }

template <class T> void copy_to(const Matrix<T>& target, const Matrix<T>& a) {
  std::copy_n(a.data, target.size(), target.data);
}

// LU factors, stored as those of lu.cc are.
template <class T> struct LU {
  Dense<T> columns;
  Dense<int> pivots;

  static LU of(Dense<T> a) {
    int n = a.rows, info;
    LU lu{std::move(a), {1, n}};
    transpose(lu.columns);
    fortran<T>("getrf", n, n, lu.columns.data, n, lu.pivots.data, &info);
    for (int i = 0; i < n; ++i) --lu.pivots[i];
    return lu;
  }

  // A⁻¹ B.
  Dense<T> solve(Dense<T> b) const {
    int n = b.rows;
    for (int i = 0; i < n; ++i)
      if (int p = pivots[i]; i < p && p < n) std::swap_ranges(&b(i, 0), &b(i, 0) + b.cols, &b(p, 0));
    Blas<T>::trsm('R', 'L', 'T', 'U', b.cols, n, T(1), columns.data, n, b.data, b.cols);
    Blas<T>::trsm('R', 'U', 'T', 'N', b.cols, n, T(1), columns.data, n, b.data, b.cols);
    return b;
  }
};

template <class T> Dense<T> inverse(Dense<T> a) {
  int n = a.rows, info;  // Fortran inverts the transpose, which is the transpose of the inverse
  Dense<int> pivots(1, n);
  fortran<T>("getrf", n, n, a.data, n, pivots.data, &info);
  if (info) return not_a_number<T> * a;
  fortran<T>("getri", n, a.data, n, pivots.data, Dense<T>(n, n).data, n * n, &info);
  return a;
}

}  // namespace thunks
