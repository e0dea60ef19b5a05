// The rounding errors of computed eigenvalues and singular values, as spectral.py defines them.
#include "blas.h"

namespace thunks {
namespace {

constexpr int kTiny = 8;  // up to this size, a call of BLAS takes longer than the product

// Operands: A, U, the values, V or with `transposed` its transpose, and whether to do anything.
template <class T> void value_errors(Call& call) {
  using R = Real<T>;
  auto errors = call.result<R>(0);
  std::fill_n(errors.data, errors.size(), R(0));
  if (!call.operand<bool>(4)[0]) return;
  auto a = call.operand<T>(0), u = call.operand<T>(1), v = call.operand<T>(3);
  int m = a.rows, n = a.cols, k = u.cols;
  char trans = call.flag("transposed") ? 'T' : 'N';
  auto times = [&](auto* left, auto* right) {
    using S = std::remove_pointer_t<decltype(left)>;
    Matrix<S> y{call.scratch<S>(u.size()), m, k};
    if (std::max(m, n) > kTiny) {
      Blas<S>::gemm(trans, 'N', k, m, n, S(1), right, v.cols, left, n, S(0), y.data, k);
      return y;
    }
    for (int i = 0; i < m; ++i)
      for (int j = 0; j < k; ++j) {
        S sum = 0;
        for (int l = 0; l < n; ++l) sum += left[i * n + l] * right[trans == 'T' ? j * n + l : l * k + j];
        y(i, j) = sum;
      }
    return y;
  };
  auto magnitudes = [&](Matrix<T> x, R factor) {
    R* y = call.scratch<R>(x.size());
    for (Index i = 0; i < x.size(); ++i) y[i] = factor * std::abs(x[i]);
    return y;
  };
  auto image = times(a.data, v.data);
  auto noise = times(magnitudes(a, std::numeric_limits<R>::epsilon()), magnitudes(v, 1));
  auto values = call.operand<R>(2);
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < k; ++j) errors[j] += std::real(conjugate(u(i, j)) * image(i, j));
  for (int j = 0; j < k; ++j) {
    R off = std::abs(errors[j] - values[j]);
    errors[j] = std::abs(values[j]) <= R(1.25) * off ? off : off / 12;
  }
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < k; ++j) errors[j] += std::abs(u(i, j)) * noise(i, j);
}
THUNKS_KERNEL(value_errors);

}  // namespace
}  // namespace thunks
