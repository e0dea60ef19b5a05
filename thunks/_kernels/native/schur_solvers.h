// Sylvester equations in Schur form, halved recursively so that gemm does the work (Jonsson and
// Kågström, "Recursive blocked algorithms for solving triangular systems", 2002).
//
// LAPACK's trsyl goes entry by entry, has no discrete form, and replaces every pivot that is small
// beside the whole matrix, which spoils a graded one.
#pragma once

#include "dense.h"

namespace thunks {

template <class T> struct Block {
  T* data;
  int rows, cols, stride;

  T& operator()(Index i, Index j) const { return data[i * stride + j]; }
  Block part(int i, int j, int m, int n) const { return {&(*this)(i, j), m, n, stride}; }
  // Two diagonal blocks and the corner between them, without cutting a 2 x 2 block.
  int half() const { return rows / 2 + ((*this)(rows / 2, rows / 2 - 1) != T(0)); }
  Block head() const { return part(0, 0, half(), half()); }
  Block corner() const { return part(0, half(), half(), rows - half()); }
  Block tail() const { return part(half(), half(), rows - half(), rows - half()); }
  bool is_atom() const { return rows == 1 || (rows == 2 && (*this)(1, 0) != T(0)); }
};

template <class T> Block<T> whole(Matrix<T> a) { return {a.data, a.rows, a.cols, a.cols}; }

// C = alpha A B, plus C if `adds`.
template <class T> void multiply(Real<T> alpha, Block<T> a, Block<T> b, bool adds, Block<T> c) {
  if (Index(c.rows) * c.cols * a.cols > 256)
    return Blas<T>::gemm('N', 'N', c.cols, c.rows, a.cols, T(alpha), b.data, b.stride, a.data,
                      a.stride, T(adds), c.data, c.stride);
  for (int i = 0; i < c.rows; ++i)
    for (int j = 0; j < c.cols; ++j) {
      T sum = 0;
      for (int k = 0; k < a.cols; ++k) sum += a(i, k) * b(k, j);
      c(i, j) = (adds ? c(i, j) : T(0)) + alpha * sum;
    }
}

// Overwrites C with the X for which A X + X B = C, or A X B - X = C if there is a `product`.
template <class T> struct Sylvester {
  T* product;     // room for a matrix like X
  Real<T> noise;  // over a zero pivot, an entry up to this size gives zero

  void operator()(Block<T> a, Block<T> b, Block<T> c) const {
    if (a.is_atom() && b.is_atom()) {
      if (a.rows == 1) return b.rows == 1 ? eliminate<1, 1>(a, b, c) : eliminate<1, 2>(a, b, c);
      return b.rows == 1 ? eliminate<2, 1>(a, b, c) : eliminate<2, 2>(a, b, c);
    }
    if (b.is_atom() || (!a.is_atom() && a.rows >= b.rows)) {
      auto top = c.part(0, 0, a.half(), c.cols), rest = c.part(top.rows, 0, c.rows - top.rows, c.cols);
      (*this)(a.tail(), b, rest);
      multiply<T>(-1, a.corner(), product ? times(rest, b) : rest, true, top);
      (*this)(a.head(), b, top);
    } else {
      auto left = c.part(0, 0, c.rows, b.half()), rest = c.part(0, left.cols, c.rows, c.cols - left.cols);
      (*this)(a, b.head(), left);
      multiply<T>(-1, product ? times(a, left) : left, b.corner(), true, rest);
      (*this)(a, b.tail(), rest);
    }
  }

  Block<T> times(Block<T> a, Block<T> b) const {
    Block<T> c{product, a.rows, b.cols, b.cols};
    multiply<T>(1, a, b, false, c);
    return c;
  }

  T coefficient(Block<T> a, Block<T> b, int i, int j, int k, int l) const {
    if (product) return a(i, k) * b(l, j) - T(i == k && j == l);
    return (j == l ? a(i, k) : T(0)) + (i == k ? b(l, j) : T(0));
  }

  // At most four unknowns, by Gaussian elimination with complete pivoting.
  template <int rows, int cols> void eliminate(Block<T> a, Block<T> b, Block<T> c) const {
    constexpr int n = rows * cols;
    T system[n][n + 1], *unknowns[n];
    for (int i = 0; i < n; ++i) {
      for (int j = 0; j < n; ++j) system[i][j] = coefficient(a, b, i / cols, i % cols, j / cols, j % cols);
      system[i][n] = *(unknowns[i] = &c(i / cols, i % cols));
    }
#pragma GCC unroll 3
    for (int k = 0; k < n - 1; ++k) {
      int place = k * n + k;
      Real<T> most = 0;
      for (int i = k; i < n; ++i)
        for (int j = k; j < n; ++j) {  // with no branch to mispredict
          Real<T> size = magnitude(system[i][j]);
          place += (size > most) * (i * n + j - place), most = std::max(most, size);
        }
      int row = place / n, column = place % n;
      std::swap(system[k], system[row]);
      std::swap(unknowns[k], unknowns[column]);
      for (int i = 0; i < n; ++i) std::swap(system[i][k], system[i][column]);
      for (int i = k + 1; i < n; ++i) {
        T factor = system[i][k] / system[k][k];
        for (int j = k + 1; j <= n; ++j) system[i][j] -= factor * system[k][j];
      }
    }
    for (int k = n - 1; k >= 0; --k) {
      T x = system[k][n];
      for (int j = k + 1; j < n; ++j) x -= system[k][j] * *unknowns[j];
      *unknowns[k] = system[k][k] == T(0) && std::abs(x) <= noise ? T(0) : x / system[k][k];
    }
  }
};

}  // namespace thunks
