// The reduction A = Q T Qᴴ of a Hermitian matrix to a real tridiagonal one, and a few eigenpairs.
#include "blas.h"

namespace thunks {
namespace {

// Results: Q's reflectors, one in each row, their factors, and T's diagonal and the one beside it.
template <class T> void hetrd(Call& call) {
  using R = Real<T>;
  auto a = call.operand<T>(0), q = call.result<T>(0);
  if (!is_finite(a)) return call.fail();
  int n = a.rows, lwork = 64 * n, info;
  below_diagonal(n, [=](int i, int j) {
    q(j, i) = a(i, j) / R(2) + conjugate(a(j, i)) / R(2);
    q(i, j) = 0;
  });
  for (int i = 0; i < n; ++i) q(i, i) = std::real(a(i, i));
  fortran<T>(is_complex<T> ? "hetrd" : "sytrd", 'L', n, q.data, n, call.result<R>(2).data,
             call.result<R>(3).data, call.result<T>(1).data, call.scratch<T>(lwork), lwork, &info);
}
THUNKS_KERNEL(hetrd);

// Results: the eigenvalues from index `first` on, and their vectors, one in each row.
template <class T> void stevx(Call& call) {
  using R = Real<T>;
  auto d = call.operand<R>(0), e = call.operand<R>(1), w = call.result<R>(0), z = call.result<R>(1);
  if (!is_finite(d) || !is_finite(e)) return call.fail();
  int n = d.cols, first = call.flag("first"), count = w.cols, found, info;
  R* work = call.scratch<R>(8 * Index(n));
  R *diagonal = work + 5 * Index(n), *beside = diagonal + n, *values = beside + n;  // it may scale T
  std::copy_n(d.data, n, diagonal);
  std::copy_n(e.data, n - 1, beside);
  int* iwork = call.scratch<int>(6 * Index(n));
  fortran<R>("stevx", 'V', 'I', n, diagonal, beside, R(0), R(0), first + 1, first + count,
             2 * std::numeric_limits<R>::min(), &found, values, z.data, n, work, iwork + n, iwork, &info);
  if (info || found != count) return call.fail();
  std::copy_n(values, count, w.data);
}
THUNKS_KERNEL(stevx);

// Multiplies each row of x, as a column, by Q or with `inverse` by Qᴴ. LAPACK's own routine would
// write to the reflectors, which other threads may be reading.
template <class T> void ormtr(Call& call) {
  auto q = call.operand<T>(0), tau = call.operand<T>(1), x = call.result<T>(0, 2);
  bool inverse = call.flag("inverse");
  int n = q.rows;
  T* scratch = call.scratch<T>(Index(x.rows / 16 + 1) * n + x.rows);
  for_spans(x.rows, 4 * work<T>(n, n, x.rows), [=](Span rows) {
    T* v = scratch + x.rows + Index(rows.first / 16) * n;
    for (int step = 0; step < n - 1; ++step) {
      int i = inverse ? step : n - 2 - step, length = n - 1 - i;
      std::copy_n(&q(i, i + 1), length, v);
      v[0] = 1;
      fortran<T>("larf", 'L', length, rows.size, v, 1, inverse ? conjugate(tau[i]) : tau[i],
                 &x(rows.first, i + 1), n, scratch + rows.first);
    }
  });
}
THUNKS_KERNEL(ormtr);

}  // namespace
}  // namespace thunks
