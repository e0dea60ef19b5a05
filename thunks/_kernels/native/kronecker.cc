// A small Sylvester equation as one linear system, with the test of whether it is singular.
#include "kernel.h"

namespace thunks {
namespace {

// Solves A X + X B = C, or A X B - X = C if `discrete`, from getrf's factors of that system.
template <class T> void kronecker_solve(Call& call) {
  auto a = call.operand<T>(0), b = call.operand<T>(1), x = call.result<T>(0, 2);
  auto c = call.operand<T>(2), lu = call.operand<T>(3);
  auto pivots = call.operand<int>(4);
  int m = a.rows, n = b.rows, size = m * n;

  for (int i = 0; i < size; ++i) std::swap(x[i], x[pivots[i]]);
  fortran<T>("trsv", 'L', 'N', 'U', size, lu.data, size, x.data, 1);
  fortran<T>("trsv", 'U', 'N', 'N', size, lu.data, size, x.data, 1);
  if (!is_finite(x) || !is_finite(a) || !is_finite(b)) return call.fail();

  // The test of `is_singular`, in kronecker.py. Y is X scaled, and Z solves the transposed equation.
  T* memory = call.scratch<T>(4 * size);
  Matrix<T> y{memory, m, n}, z{memory + size, m, n}, yb = y, ay = y;
  Real<T> peak = 0, norm = 0, rounding = 0;
  for (int i = 0; i < size; ++i) peak = std::max(peak, std::abs(x[i]));
  if (peak == 0) return;
  for (int i = 0; i < size; ++i) z[i] = conjugate(y[i] = x[i] / peak), norm += std::norm(y[i]);
  fortran<T>("trsv", 'U', 'T', 'N', size, lu.data, size, z.data, 1);
  fortran<T>("trsv", 'L', 'T', 'U', size, lu.data, size, z.data, 1);
  for (int i = size - 1; i >= 0; --i) std::swap(z[i], z[pivots[i]]);

  auto sum = [](int count, auto term, int skipped = -1) {
    T total = 0;
    for (int k = 0; k < count; ++k)
      if (k != skipped) total += term(k);
    return total;
  };
  bool discrete = call.flag("discrete");
  if (discrete) {
    yb.data = memory + 2 * size, ay.data = memory + 3 * size;
    for (int i = 0; i < m; ++i)
      for (int j = 0; j < n; ++j) {
        yb(i, j) = sum(n, [&](int k) { return y(i, k) * b(k, j); });
        ay(i, j) = sum(m, [&](int k) { return a(i, k) * y(k, j); });
      }
  }
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < m; ++j)
      if (i != j) rounding += std::abs(a(i, j) * sum(n, [&](int k) { return z(i, k) * yb(j, k); }));
  for (int i = 0; i < n; ++i)
    for (int j = 0; j < n; ++j)
      if (i != j) rounding += std::abs(b(i, j) * sum(m, [&](int k) { return ay(k, i) * z(k, j); }));
  T residual = 0;
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < n; ++j) {
      T p = a(i, i), q = b(j, j), diagonal = discrete ? p * q - T(1) : p + q;
      T by_a = sum(m, [&](int k) { return a(i, k) * yb(k, j); }, i);
      T by_b = sum(n, [&](int k) { return y(i, k) * b(k, j); }, j);
      T left_side = diagonal * y(i, j) + (discrete ? p * by_b : by_b) + by_a;
      residual += z(i, j) * (c(i, j) / peak - left_side);
      Real<T> weight = std::abs(diagonal) + (discrete ? 3 * std::abs(p * q) / 16 : 0);
      rounding += weight * std::abs(z(i, j) * y(i, j));
    }
  Real<T> eps = std::numeric_limits<Real<T>>::epsilon();
  if (!(8 * (std::abs(residual) + eps * rounding) <= norm)) call.fail();
}
THUNKS_KERNEL(kronecker_solve);

}  // namespace
}  // namespace thunks
