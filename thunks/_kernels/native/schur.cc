// Balancing, the Schur form of a matrix, and the stable subspace of a pencil.
#include "kernel.h"

namespace thunks {
namespace {

// A copy by columns. LAPACK's accuracy on a graded matrix differs from that on its transpose.
template <class T> Matrix<T> by_columns(Matrix<T> a, T* memory) {
  Matrix<T> copy{memory, a.rows, a.cols};
  if (memory != a.data) std::copy_n(a.data, a.size(), memory);
  transpose(copy);
  return copy;
}

// Calls `f(work, length)` to ask for the length, and again to do the work.
template <class T, class F> void with_workspace(Call& call, F f) {
  T query = 0;
  f(&query, -1);
  int length = workspace(query);
  f(call.scratch<T>(length), length);
}

template <class T> void gebal(Call& call) {
  auto a = call.operand<T>(0);
  if (!is_finite(a)) return call.fail();
  int n = a.rows, low, high, info;
  fortran<T>("gebal", 'S', n, by_columns(a, call.scratch<T>(a.size())).data, n, &low, &high,
             call.result<Real<T>>(0).data, &info);
}
THUNKS_KERNEL(gebal);

// A = V T W. V is the balancing times the Schur vectors, and W is its inverse.
template <class T> void gees(Call& call) {
  auto a = call.operand<T>(0), v = call.result<T>(1), w = call.result<T>(2);
  if (!is_finite(a)) return call.fail();
  auto t = by_columns(a, call.result<T>(0).data);
  int n = t.rows, low, high, sorted, info;
  auto scales = call.scratch<Real<T>>(2 * n);
  auto values = call.scratch<T>(2 * n);
  fortran<T>("gebal", 'B', n, t.data, n, &low, &high, scales, &info);
  with_workspace<T>(call, [&](T* work, int length) {
    if constexpr (is_complex<T>)
      fortran<T>("gees", 'V', 'N', nullptr, n, t.data, n, &sorted, values, v.data, n, work, length,
                 scales + n, nullptr, &info);
    else
      fortran<T>("gees", 'V', 'N', nullptr, n, t.data, n, &sorted, values, values + n, v.data, n,
                 work, length, nullptr, &info);
  });
  if (info) return call.fail();
  std::transform(v.data, v.data + v.size(), w.data, conjugate<T>);
  fortran<T>("gebak", 'B', 'R', n, low, high, scales, n, v.data, n, &info);
  fortran<T>("gebak", 'B', 'L', n, low, high, scales, n, w.data, n, &info);
  transpose(t), transpose(v);
}
THUNKS_KERNEL(gees);

// Whether the eigenvalue alpha / beta is stable. LAPACK makes beta real and not negative.
template <class R, bool discrete> int is_stable(std::complex<R>* alpha, std::complex<R>* beta) {
  return discrete ? std::abs(*alpha) < beta->real() : alpha->real() < 0 && beta->real() > 0;
}
template <class R, bool discrete> int is_stable_in_parts(R* re, R* im, R* beta) {
  std::complex<R> numerator(*re, *im), denominator(*beta);
  return is_stable<R, discrete>(&numerator, &denominator);
}

// The leading half of the right Schur vectors of H - λ J, with the stable eigenvalues first.
template <class T> void gges(Call& call) {
  using R = Real<T>;
  auto h = call.operand<T>(0), j = call.operand<T>(1), basis = call.result<T>(0);
  if (!is_finite(h) || !is_finite(j)) return call.fail();
  h = by_columns(h, call.scratch<T>(h.size())), j = by_columns(j, call.scratch<T>(j.size()));
  int n = h.rows, stable, info;
  Matrix<T> z{call.scratch<T>(h.size()), n, n};
  auto values = call.scratch<T>(3 * n);
  auto chosen = call.scratch<int>(n);
  bool discrete = call.flag("discrete");
  with_workspace<T>(call, [&](T* work, int length) {
    if constexpr (is_complex<T>) {
      auto select = discrete ? is_stable<R, true> : is_stable<R, false>;
      fortran<T>("gges", 'N', 'V', 'S', reinterpret_cast<void*>(select), n, h.data, n, j.data, n,
                 &stable, values, values + n, z.data, 1, z.data, n, work, length,
                 call.scratch<R>(8 * n), chosen, &info);
    } else {
      auto select = discrete ? is_stable_in_parts<R, true> : is_stable_in_parts<R, false>;
      fortran<T>("gges", 'N', 'V', 'S', reinterpret_cast<void*>(select), n, h.data, n, j.data, n,
                 &stable, values, values + n, values + 2 * n, z.data, 1, z.data, n, work, length,
                 chosen, &info);
    }
  });
  if (info || stable != basis.cols) return call.fail();
  for (int i = 0; i < n; ++i)
    for (int k = 0; k < basis.cols; ++k) basis(i, k) = z(k, i);
}
THUNKS_KERNEL(gges);

}  // namespace
}  // namespace thunks
