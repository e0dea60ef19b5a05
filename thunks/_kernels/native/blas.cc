#include "blas.h"

#include <cctype>
#include <vector>

namespace thunks {
namespace {

// A product with a vector waits for memory, so each entry costs as much as this many in a gemm.
constexpr int memory_bound = 24;

template <class T> bool conjugates(bool hermitian) { return is_complex<T> && hermitian; }

// y += alpha A x and v += alpha Aᴴ u, with one pass over A.
template <class T>
FOR_EACH_VECTOR_WIDTH void both_ways(int m, int n, T alpha, const T* a, int lda, const T* x,
                                     T* __restrict y, const T* u, T* v) {
  int j = 0;
  if constexpr (!is_complex<T>)
    for (; j + 4 <= n; j += 4) {
      const T *a0 = at(a, lda, 0, j), *a1 = a0 + lda, *a2 = a1 + lda, *a3 = a2 + lda;
      T x0 = alpha * x[j], x1 = alpha * x[j + 1], x2 = alpha * x[j + 2], x3 = alpha * x[j + 3];
      T v0 = 0, v1 = 0, v2 = 0, v3 = 0;
#pragma omp simd reduction(+ : v0, v1, v2, v3)
      for (int i = 0; i < m; ++i) {
        y[i] += a0[i] * x0 + a1[i] * x1 + a2[i] * x2 + a3[i] * x3;
        v0 += a0[i] * u[i], v1 += a1[i] * u[i], v2 += a2[i] * u[i], v3 += a3[i] * u[i];
      }
      v[j] += alpha * v0, v[j + 1] += alpha * v1, v[j + 2] += alpha * v2, v[j + 3] += alpha * v3;
    }
  for (; j < n && m; j += 8) {  // few enough columns to be read again from the cache
    int size = std::min(8, n - j);
    fortran<T>("gemv", 'N', m, size, alpha, at(a, lda, 0, j), lda, x + j, 1, T(1), y, 1);
    fortran<T>("gemv", 'C', m, size, alpha, at(a, lda, 0, j), lda, u, 1, T(1), v + j, 1);
  }
}

// C = alpha X Y* + beta C on one triangle, and with `twice` plus the adjoint of alpha X Y*.
// X is op(A), and Y is op(B).
template <class T>
void update_triangle(bool twice, bool hermitian, char uplo, char trans, int n, int k, T alpha,
                     const T* a, int lda, const T* b, int ldb, T beta, T* c, int ldc) {
  hermitian = conjugates<T>(hermitian);
  char star = hermitian ? 'C' : 'T', left = trans == 'N' ? 'N' : star, right = trans == 'N' ? star : 'N';
  for_lower_tiles(n, work<T>(n, n, k) / (twice ? 1 : 2), [=](Span i, Span j) {
    if (uplo == 'U') std::swap(i, j);
    auto x = [=](Span s) { return at(a, lda, s.first, 0, trans); };
    auto y = [=](Span s) { return at(b, ldb, s.first, 0, trans); };
    T* tile = at(c, ldc, i.first, j.first);
    // Where Fortran takes a real scalar, it reads the real part of ours.
    if (i.first == j.first && twice)
      return fortran<T>(hermitian ? "her2k" : "syr2k", uplo, left, i.size, k, alpha, x(i), lda, y(i),
                        ldb, beta, tile, ldc);
    if (i.first == j.first)
      return fortran<T>(hermitian ? "herk" : "syrk", uplo, left, i.size, k, alpha, x(i), lda, beta,
                        tile, ldc);
    fortran<T>("gemm", left, right, i.size, j.size, k, alpha, x(i), lda, y(j), ldb, beta, tile, ldc);
    if (twice)
      fortran<T>("gemm", left, right, i.size, j.size, k, hermitian ? conjugate(alpha) : alpha, y(i),
                 ldb, x(j), lda, T(1), tile, ldc);
  });
}

// trsm if it `solves`, and else trmm. The lines of B that A acts on one by one are shared out if
// there are enough. Otherwise A is halved, which leaves half of the work to a gemm.
template <class T>
void triangular(bool solves, char side, char uplo, char trans, char diag, int m, int n, T alpha,
                const T* a, int lda, T* b, int ldb) {
  bool left = side == 'L';
  int order = left ? m : n, lines = left ? n : m;
  auto on = [=](Span s, Span l, T scale) {  // the diagonal block s of A, and the lines l
    triangular(solves, side, uplo, trans, diag, left ? s.size : l.size, left ? l.size : s.size, scale,
               at(a, lda, s.first, s.first), lda, at(b, ldb, s.first, l.first, left ? 'N' : 'T'), ldb);
  };
  double cost = work<T>(order, order, lines) / 2;
  int pieces = pieces_for(cost);
  if (pieces > 1 && lines >= std::clamp(order / 4, 16, 256) * pieces)
    return for_spans(lines, cost, [=](Span l) { on({0, order}, l, alpha); });
  // OpenBLAS's trsm is slower than its gemm, so it gets only small blocks even on one thread.
  if (order <= 64 || (pieces == 1 && !(solves && lines >= 16)))
    return fortran<T>(solves ? "trsm" : "trmm", side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb);

  int half = half_of(order);
  Span from{0, half}, to{half, order - half}, all{0, lines};  // `to` depends on `from`
  if (left != ((uplo == 'L') == (trans == 'N'))) std::swap(from, to);
  const T* corner = uplo == 'L' ? at(a, lda, half, 0) : at(a, lda, 0, half);
  auto couple = [=](T scale, T beta) {
    if (left)
      Blas<T>::gemm(trans, 'N', to.size, n, from.size, scale, corner, lda, b + from.first, ldb, beta,
                    b + to.first, ldb);
    else
      Blas<T>::gemm('N', trans, m, to.size, from.size, scale, at(b, ldb, 0, from.first), ldb, corner,
                    lda, beta, at(b, ldb, 0, to.first), ldb);
  };
  if (solves) on(from, all, alpha), couple(-1, alpha), on(to, all, 1);
  else on(to, all, alpha), couple(alpha, 1), on(from, all, alpha);
}

}  // namespace

template <class T>
void Blas<T>::gemm(char trans_a, char trans_b, int m, int n, int k, T alpha, const T* a, int lda,
                   const T* b, int ldb, T beta, T* c, int ldc) {
  for_tiles(m, n, work<T>(m, n, k), [=](Span i, Span j) {
    fortran<T>("gemm", trans_a, trans_b, i.size, j.size, k, alpha, at(a, lda, i.first, 0, trans_a), lda,
               at(b, ldb, 0, j.first, trans_b), ldb, beta, at(c, ldc, i.first, j.first), ldc);
  });
}

template <class T>
void Blas<T>::gemv(char trans, int m, int n, T alpha, const T* a, int lda, const T* x, int incx,
                   T beta, T* y, int incy) {
  bool plain = trans == 'N';
  for_spans(plain ? m : n, incy > 0 ? work<T>(m, n, memory_bound) : 0, [=](Span s) {
    fortran<T>("gemv", trans, plain ? s.size : m, plain ? n : s.size, alpha, at(a, lda, s.first, 0, trans),
               lda, x, incx, beta, y + Index(s.first) * incy, incy);
  });
}

// Each thread takes columns of the lower triangle, of equal area, and has a sum of its own.
template <class T>
void Blas<T>::hemv(char uplo, int n, T alpha, const T* a, int lda, const T* x, int incx, T beta,
                   T* y, int incy) {
  const char* name = is_complex<T> ? "hemv" : "symv";
  double cost = work<T>(n, n, memory_bound) / 2;
  int count = threads_for(cost);
  if (count == 1 || uplo != 'L' || incx != 1 || incy != 1)
    return fortran<T>(name, uplo, n, alpha, a, lda, x, incx, beta, y, incy);

  std::vector<T> sums(Index(count) * n);
  auto edge = [=](Index i) { return n - int(n * std::sqrt(1 - double(i) / count)); };
  parallel_for(count, cost, [&](Index i) {
    int first = edge(i), end = edge(i + 1);
    T *sum = &sums[i * n], one = 1;
    fortran<T>(name, 'L', end - first, alpha, at(a, lda, first, first), lda, x + first, 1, one,
               sum + first, 1);
    both_ways(n - end, end - first, alpha, at(a, lda, end, first), lda, x + first, sum + end, x + end,
              sum + first);
  });
  for (int j = 0; j < n; ++j) y[j] = beta == T(0) ? T(0) : beta * y[j];
  for (Index i = 0; i < count; ++i)
    for (int j = edge(i); j < n; ++j) y[j] += sums[i * n + j];
}

// A tile needs one diagonal block of A, and what lies before and after it.
template <class T>
void Blas<T>::symm(bool hermitian, char side, char uplo, int m, int n, T alpha, const T* a, int lda,
                   const T* b, int ldb, T beta, T* c, int ldc) {
  hermitian = conjugates<T>(hermitian);
  bool left = side == 'L';
  int order = left ? m : n;
  for_tiles(m, n, work<T>(m, n, order), [=](Span i, Span j) {
    Span own = left ? i : j;
    T* tile = at(c, ldc, i.first, j.first);
    fortran<T>(hermitian ? "hemm" : "symm", side, uplo, i.size, j.size, alpha,
               at(a, lda, own.first, own.first), lda, at(b, ldb, i.first, j.first), ldb, beta, tile, ldc);
    for (Span k : {Span{0, own.first}, Span{own.end(), order - own.end()}}) {
      if (!k.size) continue;
      int row = left ? i.first : k.first, column = left ? k.first : j.first;
      char trans = (row > column) == (uplo == 'L') ? 'N' : hermitian ? 'C' : 'T';
      const T* block = at(a, lda, row, column, trans);
      if (left)
        fortran<T>("gemm", trans, 'N', i.size, j.size, k.size, alpha, block, lda,
                   at(b, ldb, k.first, j.first), ldb, T(1), tile, ldc);
      else
        fortran<T>("gemm", 'N', trans, i.size, j.size, k.size, alpha, at(b, ldb, i.first, k.first), ldb,
                   block, lda, T(1), tile, ldc);
    }
  });
}

template <class T>
void Blas<T>::syrk(bool hermitian, char uplo, char trans, int n, int k, T alpha, const T* a, int lda,
                   T beta, T* c, int ldc) {
  update_triangle(false, hermitian, uplo, trans, n, k, alpha, a, lda, a, lda, beta, c, ldc);
}

template <class T>
void Blas<T>::syr2k(bool hermitian, char uplo, char trans, int n, int k, T alpha, const T* a, int lda,
                    const T* b, int ldb, T beta, T* c, int ldc) {
  update_triangle(true, hermitian, uplo, trans, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

template <class T>
void Blas<T>::trmm(char side, char uplo, char trans, char diag, int m, int n, T alpha, const T* a,
                   int lda, T* b, int ldb) {
  triangular(false, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb);
}

template <class T>
void Blas<T>::trsm(char side, char uplo, char trans, char diag, int m, int n, T alpha, const T* a,
                   int lda, T* b, int ldb) {
  triangular(true, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb);
}

template struct Blas<float>;
template struct Blas<double>;
template struct Blas<std::complex<float>>;
template struct Blas<std::complex<double>>;

// LAPACK finds BLAS by name, and the dynamic linker looks in this library before OpenBLAS. So the
// drivers for eigenvalues, singular values and QR get the versions above for their products.
#define BLAS_FOR_LAPACK(letter, T, he)                                                              \
  EXPORT void OPENBLAS(letter##gemm_)(char& ta, char& tb, int& m, int& n, int& k, T& alpha, T* a,   \
                                      int& lda, T* b, int& ldb, T& beta, T* c, int& ldc) {          \
    Blas<T>::gemm(std::toupper(ta), std::toupper(tb), m, n, k, alpha, a, lda, b, ldb, beta, c, ldc); \
  }                                                                                                 \
  EXPORT void OPENBLAS(letter##gemv_)(char& trans, int& m, int& n, T& alpha, T* a, int& lda, T* x,  \
                                      int& incx, T& beta, T* y, int& incy) {                        \
    Blas<T>::gemv(std::toupper(trans), m, n, alpha, a, lda, x, incx, beta, y, incy);                \
  }                                                                                                 \
  EXPORT void OPENBLAS(letter##he##mv_)(char& uplo, int& n, T& alpha, T* a, int& lda, T* x,         \
                                        int& incx, T& beta, T* y, int& incy) {                      \
    Blas<T>::hemv(std::toupper(uplo), n, alpha, a, lda, x, incx, beta, y, incy);                    \
  }                                                                                                 \
  EXPORT void OPENBLAS(letter##he##r2k_)(char& uplo, char& trans, int& n, int& k, T& alpha, T* a,   \
                                         int& lda, T* b, int& ldb, Real<T>& beta, T* c, int& ldc) { \
    Blas<T>::syr2k(true, std::toupper(uplo), std::toupper(trans), n, k, alpha, a, lda, b, ldb,      \
                   beta, c, ldc);                                                                   \
  }                                                                                                 \
  EXPORT void OPENBLAS(letter##trmm_)(char& side, char& uplo, char& trans, char& diag, int& m,      \
                                      int& n, T& alpha, T* a, int& lda, T* b, int& ldb) {           \
    Blas<T>::trmm(std::toupper(side), std::toupper(uplo), std::toupper(trans), std::toupper(diag),  \
                  m, n, alpha, a, lda, b, ldb);                                                     \
  }

BLAS_FOR_LAPACK(s, float, sy)
BLAS_FOR_LAPACK(d, double, sy)
BLAS_FOR_LAPACK(c, std::complex<float>, he)
BLAS_FOR_LAPACK(z, std::complex<double>, he)

}  // namespace thunks
