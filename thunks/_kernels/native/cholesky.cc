// The Cholesky factor and what is computed from it. Fortran sees L as U = Lᵀ, and Uᴴ U = conj(A).
#include "blas.h"

namespace thunks {
namespace {

// Halving leaves nearly all of the work to BLAS on large blocks. Returns whether it succeeded.
template <class T> bool factorize(int n, T* u, int ldu) {
  int half = half_of(n), rest = n - half, info = 0;
  if (n <= 64) return fortran<T>("potrf", 'U', n, u, ldu, &info), !info;
  if (!factorize(half, u, ldu)) return false;
  T *u12 = at(u, ldu, 0, half), *u22 = at(u, ldu, half, half);
  Blas<T>::trsm('L', 'U', 'C', 'N', half, rest, 1, u, ldu, u12, ldu);
  Blas<T>::syrk(true, 'U', 'C', rest, half, -1, u12, ldu, 1, u22, ldu);
  return factorize(rest, u22, ldu);
}

// Overwrites the triangle U with that of U Uᴴ.
template <class T> void times_adjoint(int n, T* u, int ldu) {
  int half = half_of(n), rest = n - half, info;
  if (n <= 32) return fortran<T>("lauu2", 'U', n, u, ldu, &info);
  T *u12 = at(u, ldu, 0, half), *u22 = at(u, ldu, half, half);
  times_adjoint(half, u, ldu);
  Blas<T>::syrk(true, 'U', 'N', half, rest, 1, u12, ldu, 1, u, ldu);
  Blas<T>::trmm('R', 'U', 'C', 'N', half, rest, 1, u22, ldu, u12, ldu);
  times_adjoint(rest, u22, ldu);
}

// The factor of the Hermitian part of A, and its diagonal.
template <class T> void potrf(Call& call) {
  auto l = call.result<T>(0, 0), diagonal = call.result<T>(1);
  int n = l.rows;
  below_diagonal(n, [=](int i, int j) {
    l(i, j) = (l(i, j) + conjugate(l(j, i))) * Real<T>(0.5);
    l(j, i) = 0;
  });
  for (int i = 0; i < n; ++i) l(i, i) = std::real(l(i, i));
  bool failed = !factorize(n, l.data, n);
  for (int i = 0; i < n; ++i) {
    diagonal[i] = l(i, i);
    failed |= !(std::real(l(i, i)) > 0);  // OpenBLAS takes NaN for a positive pivot
  }
  if (failed) {
    call.fail();
    keep_triangle(l, true);
  }
}
THUNKS_KERNEL(potrf);

template <class T> void potri(Call& call) {
  auto z = call.result<T>(0, 0);
  int n = z.rows;
  for (int i = 0; i < n; ++i)
    if (z(i, i) == T(0)) return call.fail();
  invert_upper(n, z.data, n);
  times_adjoint(n, z.data, n);
  mirror(z, true);
}
THUNKS_KERNEL(potri);

// A X = B, which Fortran sees as Xᵀ Uᴴ U = Bᵀ. With `rows`, the buffers hold Bᵀ and Xᵀ.
template <class T> void potrs(Call& call) {
  auto l = call.operand<T>(0), x = call.result<T>(0, 1);
  int n = l.rows;
  bool is_vector = x.size() == n;
  if (!is_vector && !call.flag("rows")) {
    for (char op : {'N', 'C'})
      Blas<T>::trsm('R', 'U', op, 'N', x.cols, n, T(1), l.data, n, x.data, x.cols);
    return;
  }
  auto conjugate_x = [=] {
    if constexpr (is_complex<T>) std::transform(x.data, x.data + x.size(), x.data, conjugate<T>);
  };
  conjugate_x();
  for (char op : {'C', 'N'})
    if (is_vector) fortran<T>("trsv", 'U', op, 'N', n, l.data, n, x.data, 1);
    else Blas<T>::trsm('L', 'U', op, 'N', n, x.rows, 1, l.data, n, x.data, n);
  conjugate_x();
}
THUNKS_KERNEL(potrs);

// The sweep of portable/cholesky.py in place, for U. With H half of U's gradient,
//   G₁₂ = U₁₁⁻¹ (H₁₂ - U₁₂ G₂₂)    G₁₁ = U₁₁⁻¹ S U₁₁⁻ᴴ,
// where S mirrors the upper triangle of (H₁₁ - U₁₂ G₁₂ᴴ) U₁₁ᴴ.
template <class T> void potrf_pullback(Call& call) {
  auto u = call.operand<T>(0), g = call.result<T>(0, 1);
  int n = u.rows, block = std::clamp(n / 128 * 16, 32, 256);
  T one = 1, half = 0.5;
  for (int start = (n - 1) / block * block; start >= 0; start -= block) {
    int size = std::min(block, n - start), stop = start + size, rest = n - stop;
    T *u11 = &u(start, start), *g11 = &g(start, start);
    for (int i = start; i < stop; ++i)
      for (int j = start; j < stop; ++j) g(i, j) = j <= i ? g(i, j) * Real<T>(0.5) : 0;
    if (rest) {
      T *u12 = &u(stop, start), *g12 = &g(stop, start);
      Blas<T>::symm(true, 'R', 'U', size, rest, -one, &g(stop, stop), n, u12, n, half, g12, n);
      Blas<T>::trsm('L', 'U', 'N', 'N', size, rest, one, u11, n, g12, n);
      Blas<T>::gemm('N', 'C', size, size, rest, -one, u12, n, g12, n, one, g11, n);
    }
    Blas<T>::trmm('R', 'U', 'C', 'N', size, size, one, u11, n, g11, n);
    for (int i = start; i < stop; ++i) {
      for (int j = start; j < i; ++j) g(j, i) = conjugate(g(i, j));
      g(i, i) = std::real(g(i, i));
    }
    Blas<T>::trsm('L', 'U', 'N', 'N', size, size, one, u11, n, g11, n);
    Blas<T>::trsm('R', 'U', 'C', 'N', size, size, one, u11, n, g11, n);
  }
  mirror(g, true);
}
THUNKS_KERNEL(potrf_pullback);

template <class T> bool is_diagonal(Matrix<T> a) {
  for (int i = 0; i < a.rows; ++i)
    if (std::count(&a(i, 0), &a(i, 0) + a.cols, T(0)) + (a(i, i) != T(0)) < a.cols) return false;
  return true;
}

// W = -Z H, where H is the Hermitian part of G. The second result is room for H.
template <class T> void potri_pullback(Call& call) {
  auto z = call.operand<T>(0), g = call.operand<T>(1);
  auto w = call.result<T>(0), h = call.result<T>(1);
  int n = z.rows;
  if (is_diagonal(g)) {
    auto d = call.scratch<Real<T>>(n);
    for (int j = 0; j < n; ++j) d[j] = -std::real(g(j, j));
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < n; ++j) w(i, j) = z(i, j) * d[j];
    return;
  }
  below_diagonal(n, [=](int i, int j) { h(i, j) = g(i, j) + conjugate(g(j, i)); });
  for (int i = 0; i < n; ++i) h(i, i) = 2 * std::real(g(i, i));
  Blas<T>::symm(true, 'L', 'U', n, n, -0.5, h.data, n, z.data, n, 0, w.data, n);
}
THUNKS_KERNEL(potri_pullback);

}  // namespace
}  // namespace thunks
