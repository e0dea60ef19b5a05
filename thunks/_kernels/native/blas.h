// BLAS on XLA's threads: each call is cut into tiles, which serial OpenBLAS computes.
// The arguments are Fortran's, so matrices are stored by columns here.
#pragma once

#include "kernel.h"

namespace thunks {

template <class T> struct Blas {
  static void gemm(char trans_a, char trans_b, int m, int n, int k, T alpha, const T* a, int lda,
                   const T* b, int ldb, T beta, T* c, int ldc);
  static void gemv(char trans, int m, int n, T alpha, const T* a, int lda, const T* x, int incx,
                   T beta, T* y, int incy);
  static void hemv(char uplo, int n, T alpha, const T* a, int lda, const T* x, int incx, T beta,
                   T* y, int incy);

  // With `hermitian` and complex T, these are hemm, herk and her2k.
  static void symm(bool hermitian, char side, char uplo, int m, int n, T alpha, const T* a, int lda,
                   const T* b, int ldb, T beta, T* c, int ldc);
  static void syrk(bool hermitian, char uplo, char trans, int n, int k, T alpha, const T* a, int lda,
                   T beta, T* c, int ldc);
  static void syr2k(bool hermitian, char uplo, char trans, int n, int k, T alpha, const T* a,
                    int lda, const T* b, int ldb, T beta, T* c, int ldc);

  static void trmm(char side, char uplo, char trans, char diag, int m, int n, T alpha, const T* a,
                   int lda, T* b, int ldb);
  static void trsm(char side, char uplo, char trans, char diag, int m, int n, T alpha, const T* a,
                   int lda, T* b, int ldb);
};

// The work of m n k multiplications of T.
template <class T> double work(double m, double n, double k) {
  return m * n * k * (is_complex<T> ? 4 : 1) * sizeof(Real<T>) / sizeof(double);
}

// Entry (i, j) of a matrix that is stored by columns, or with `trans` of its transpose.
template <class T> T* at(T* a, int lda, Index i, Index j, char trans = 'N') {
  return trans == 'N' ? a + i + j * lda : a + j + i * lda;
}

// About half of n, and a multiple of 16.
inline int half_of(int n) { return (n + 16) / 32 * 16; }

// Inverts an upper triangle that has no zero on its diagonal: X₁₂ = -X₁₁ U₁₂ U₂₂⁻¹. As in LAPACK,
// the last factor is solved with, since a product with its inverse leaves a larger residual.
template <class T> void invert_upper(int n, T* u, int ldu) {
  int half = half_of(n), rest = n - half, info;
  if (n <= 32) return fortran<T>("trti2", 'U', 'N', n, u, ldu, &info);
  T *u12 = at(u, ldu, 0, half), *u22 = at(u, ldu, half, half);
  Blas<T>::trsm('R', 'U', 'N', 'N', half, rest, -1, u22, ldu, u12, ldu);
  parallel_for(2, work<T>(n, n, n) / 24, [=](Index i) { invert_upper(i ? rest : half, i ? u22 : u, ldu); });
  Blas<T>::trmm('L', 'U', 'N', 'N', half, rest, 1, u, ldu, u12, ldu);
}

}  // namespace thunks
