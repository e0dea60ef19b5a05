// The Hermitian eigendecomposition and the SVD, by divide and conquer.
//
// LAPACK destroys its input, so each kernel copies it anyway. The copy is made by columns: given
// the transpose instead, LAPACK would choose other signs for the vectors than NumPy and JAX get.
#include "kernel.h"

namespace thunks {
namespace {

// Results: w, and with `vectors` V.
template <class T> void heevd(Call& call) {
  using R = Real<T>;
  auto a = call.operand<T>(0);
  if (!is_finite(a)) return call.fail();
  bool vectors = call.flag("vectors");
  int n = a.rows, info;
  Matrix<T> v = vectors ? call.result<T>(1) : Matrix<T>{call.scratch<T>(a.size()), n, n};
  below_diagonal(n, [=](int i, int j) { v(j, i) = a(i, j) / R(2) + conjugate(a(j, i)) / R(2); });
  for (int i = 0; i < n; ++i) v(i, i) = std::real(a(i, i));

  R* w = call.result<R>(0).data;
  char job = vectors ? 'V' : 'N';
  // A workspace query would leave no room for applying the reflectors in blocks, which is faster.
  int least = 1 + 6 * n + (vectors ? 2 * n * n : 0), liwork = 3 + 5 * n;
  int lwork = least + 64 * n + (vectors && n > 32 ? 4160 : 0);
  T* work = call.scratch<T>(lwork);
  int* iwork = call.scratch<int>(liwork);
  if constexpr (is_complex<T>)
    fortran<T>("heevd", job, 'L', n, v.data, n, w, work, lwork, call.scratch<R>(least), least, iwork,
               liwork, &info);
  else
    fortran<T>("syevd", job, 'L', n, v.data, n, w, work, lwork, iwork, liwork, &info);
  if (info) return call.fail();
  if (vectors) transpose(v);
}
THUNKS_KERNEL(heevd);

// Results: s, and unless `job` is 'N', U and Vᴴ. One that is not square is left transposed.
template <class T> void gesdd(Call& call) {
  using R = Real<T>;
  auto a = call.operand<T>(0);
  if (!is_finite(a)) return call.fail();  // LAPACK might loop for ever
  int m = a.rows, n = a.cols, info;
  Matrix<T> columns{call.scratch<T>(a.size()), n, m};
  for (int top = 0; top < m; top += 16)
    for (int j = 0; j < n; ++j)
      for (int i = top; i < std::min(top + 16, m); ++i) columns(j, i) = a(i, j);

  char job = char(call.flag("job"));
  T unused = 0;
  Matrix<T> none{&unused, 1, 1};
  auto u = job == 'N' ? none : call.result<T>(1), vh = job == 'N' ? none : call.result<T>(2);
  R* s = call.result<R>(0).data;
  Index least = std::min(m, n), most = std::max(m, n);
  int* iwork = call.scratch<int>(8 * least);
  Index lrwork = least * (job == 'N' ? 7 : std::max(5 * least + 7, 2 * most + 2 * least + 1));
  [[maybe_unused]] R* rwork = call.scratch<R>(is_complex<T> ? lrwork : 0);
  auto run = [&](T* work, int lwork) {
    if constexpr (is_complex<T>)
      fortran<T>("gesdd", job, m, n, columns.data, m, s, u.data, u.cols, vh.data, vh.cols, work,
                 lwork, rwork, iwork, &info);
    else
      fortran<T>("gesdd", job, m, n, columns.data, m, s, u.data, u.cols, vh.data, vh.cols, work,
                 lwork, iwork, &info);
  };
  T work = R(5 * least * least + 72 * (m + n) + 4160);
  if (most > 32) run(&work, -1);  // the query would take as long as a small matrix does
  run(call.scratch<T>(workspace(work)), workspace(work));
  if (info) return call.fail();
  for (auto x : {u, vh})
    if (x.rows == x.cols) transpose(x);
}
THUNKS_KERNEL(gesdd);

}  // namespace
}  // namespace thunks
