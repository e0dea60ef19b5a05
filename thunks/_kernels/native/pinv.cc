// The pseudo-inverse of a real square matrix, without the singular values that are at most `cutoff`
// times the largest. It takes the cheapest of three ways that can show which those are.
//
// Fortran sees Aᵀ, whose pseudo-inverse is the transpose of A's.
#include "kernel.h"

namespace thunks {
namespace {

template <class T> T frobenius(Matrix<T> a) {
  T total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < a.size(); ++i) total += a[i] * a[i];
  return std::sqrt(total);
}

template <class T> struct Pseudoinverse {
  Call& call;
  const Matrix<T> a, x;  // the largest entry of A is near 1
  const T cutoff;
  const int n = a.rows, lwork = 5 * n * n + 72 * n + 4160;
  const T size = frobenius(a), eps = std::numeric_limits<T>::epsilon();
  T *const factors = call.scratch<T>(a.size()), *const work = call.scratch<T>(lwork);
  int* const integers = call.scratch<int>(8 * n);
  int info = 0;

  // Whether each value that X inverts is well over the cut-off. The least is at least 1 / |X|.
  bool keeps_rightly() const { return 2 * std::max(cutoff, eps) * size * frobenius(x) < 1; }

  void start() {
    std::copy_n(a.data, a.size(), factors);
    std::fill_n(x.data, x.size(), T(0));
    for (int i = 0; i < n; ++i) x(i, i) = 1, integers[i] = 0;
  }

  // Pivots that grow would spoil the inverse.
  bool by_lu() {
    start();
    fortran<T>("getrf", n, n, factors, n, integers, &info);
    if (info || !(frobenius(Matrix<T>{factors, n, n}) <= 4 * (size + n))) return false;
    fortran<T>("getri", n, factors, n, integers, work, lwork, &info);
    std::copy_n(factors, x.size(), x.data);
    return !info && keeps_rightly();
  }

  // A P = Q R, where the corner R₂₂ is dropped. It must be under the cut-off, and only rounding.
  bool by_pivoted_qr() {
    start();
    int rank = 0;
    fortran<T>("gelsy", n, n, n, factors, n, x.data, n, integers, cutoff, &rank, work, lwork, &info);
    Matrix<T> corner{factors + Index(rank) * n, n - rank, n};
    for (int j = 0; j < corner.rows; ++j)
      for (int i = 0; i < n; ++i)
        if (i < rank || i > rank + j) corner(j, i) = 0;
    T most = size * std::min(8 * eps, cutoff / std::sqrt(T(4 * n)));
    return !info && frobenius(corner) <= most && keeps_rightly();
  }

  bool by_svd() {
    start();
    T *s = call.scratch<T>(n), *u = call.scratch<T>(a.size()), *vt = call.scratch<T>(a.size());
    fortran<T>("gesdd", 'S', n, n, factors, n, s, u, n, vt, n, work, lwork, integers, &info);
    for (int j = 0; j < n; ++j)
      for (int i = 0; i < n; ++i) u[j * n + i] = s[j] > std::max(cutoff, T(0)) * s[0] ? u[j * n + i] / s[j] : 0;
    fortran<T>("gemm", 'T', 'T', n, n, n, T(1), vt, n, u, n, T(0), x.data, n);
    return !info;
  }
};

template <class T> void pinv(Call& call) {
  if constexpr (is_complex<T>) raise("this pseudo-inverse cannot be", "complex");
  else {
    auto given = call.operand<T>(0), x = call.result<T>(0);
    if (!is_finite(given)) return call.fail();
    T largest = std::numeric_limits<T>::min();
    for (Index i = 0; i < given.size(); ++i) largest = std::max(largest, std::abs(given[i]));
    T scale = std::ldexp(T(1), std::max(-std::ilogb(largest), std::numeric_limits<T>::min_exponent));
    Matrix<T> a{call.scratch<T>(given.size()), given.rows, given.cols};
    for (Index i = 0; i < a.size(); ++i) a[i] = given[i] * scale;

    Pseudoinverse<T> ways{call, a, x, call.operand<T>(1)[0]};
    if (!(ways.by_lu() || ways.by_pivoted_qr() || ways.by_svd())) return call.fail();
    for (Index i = 0; i < x.size(); ++i) x[i] *= scale;
  }
}
THUNKS_KERNEL(pinv);

}  // namespace
}  // namespace thunks
