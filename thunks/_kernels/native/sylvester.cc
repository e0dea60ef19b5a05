// Sylvester equations by Smith's series or in Schur form, step for step as in linalg/_sylvester.py.
#include "doubling.h"
#include "schur_solvers.h"

namespace thunks {
namespace {

template <class T> void series_steps(Call& call) {
  char twin = char(call.flag("twin"));
  Series<T> series{call.result<T>(1), call.result<T>(twin ? 1 : 2), twin};
  call.result<int>(0)[0] = series.prepare(call.operand<T>(0), call.operand<T>(1), call.operand<int>(2)[0]);
}
THUNKS_KERNEL(series_steps);

// A X + X B, or A X B - X. The two diagonals meet before they multiply X.
template <class T> Dense<T> left_side(Matrix<T> a, Matrix<T> b, const Matrix<T>& x, bool discrete) {
  auto off_diagonal = [](Dense<T> m) {
    for (int i = 0; i < m.rows; ++i) m(i, i) = 0;
    return m;
  };
  Dense<T> xb = x * off_diagonal(b), sum(x.rows, x.cols);
  for (int i = 0; i < x.rows; ++i)
    for (int j = 0; j < x.cols; ++j) {
      T p = a(i, i), q = b(j, j);
      sum(i, j) = discrete ? (p * q - T(1)) * x(i, j) + p * xb(i, j) : (p + q) * x(i, j) + xb(i, j);
      xb(i, j) += x(i, j) * q;
    }
  return plus_product<T>(std::move(sum), off_diagonal(a), discrete ? xb : x);
}

// The column |A| w, or the row sums of |A| if there are no weights.
template <class T> Dense<Real<T>> row_sums(const Matrix<T>& a, const Real<T>* weights = nullptr) {
  Dense<Real<T>> sums(a.rows, 1);
  for (int i = 0; i < a.rows; ++i) {
    Real<T> sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int j = 0; j < a.cols; ++j) sum += magnitude(a(i, j)) * (weights ? weights[j] : 1);
    sums[i] = sum;
  }
  return sums;
}

template <class T> void refined_solve(Call& call) {
  auto m = [&](int i) { return call.operand<T>(i); };
  auto a = m(0), b = m(1), c = m(2);
  int steps = call.operand<int>(5)[0];
  bool has_forms = call.operand<bool>(9)[0], discrete = call.flag("discrete");
  char twin = char(call.flag("twin"));
  auto approximate = [&](const Matrix<T>& rest) {
    if (has_forms) {
      auto y = m(12) * rest * m(14);
      Dense<T> room(y.rows, y.cols);
      if (!is_finite(m(10)) || !is_finite(m(13))) return not_a_number<T> * y;
      Sylvester<T>{discrete ? room.data : nullptr, -1}(whole(m(10)), whole(m(13)), whole(y));
      return m(11) * y * m(15);
    }
    auto first = discrete ? Real<T>(-1) * rest : first_term(m(6), rest, m(7), twin, m(8)[0]);
    return Series<T>{m(3), m(4), twin}.sum(std::move(first), steps);
  };

  auto x = approximate(c);
  for (int passes = 1; passes < 3; ++passes) {
    auto residual = c - left_side(a, b, x, discrete);
    auto of_x = row_sums(x), of_xb = row_sums(x, row_sums(b).data), errors = row_sums(residual);
    auto terms = discrete ? row_sums(a, of_xb.data) + of_x : row_sums(a, of_x.data) + of_xb;
    bool goes_on = !is_finite(terms) || (passes == 1 && (has_forms || (!discrete && steps > 6)));
    for (int i = 0; i < x.rows; ++i) goes_on |= !(errors[i] <= 4 * epsilon<T> * terms[i]);
    if (!goes_on) break;
    x = each([](T z, T change) { return is_finite(&change, 1) ? z + change : z; }, x, approximate(residual));
  }
  copy_to(call.result<T>(0), x);
}
THUNKS_KERNEL(refined_solve);

}  // namespace
}  // namespace thunks
