// The matrix exponential and its derivative, step for step as in linalg/_pade.py.
#include <numeric>
#include <tuple>

#include "dense.h"

namespace thunks {
namespace {

constexpr float theta = 4.25;

// That of Xʲ in the numerator of degree m.
double coefficient(int m, int j) {
  if (j > m) return 0;
  long double b = 1;
  for (int i = 0; i < j; ++i) b = b * (m - i) / ((i + 1) * (2 * m - i));
  return double(b);
}

template <class T> struct Powers {
  Dense<T> x2, x4, x6;

  Dense<T> combine(int degree, int first) const {
    Real<T> b2 = coefficient(degree, first), b4 = coefficient(degree, first + 2),
            b6 = coefficient(degree, first + 4);
    return each([=](T p, T q, T r) { return b2 * p + b4 * q + b6 * r; }, x2, x4, x6);
  }
};

// A B + C D.
template <class T>
Dense<T> two_products(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& c, const Matrix<T>& d) {
  return plus_product(a * b, c, d);
}

// A bound on the p-th root of the norm of A Bᵏ.
template <class T> Real<T> root_of_norm(int p, const Matrix<T>& a, const Matrix<T>& b, int k) {
  using R = Real<T>;
  auto sums = column_sums(a);
  R scale = std::max(largest(sums), std::numeric_limits<R>::min());
  sums = each([=](R sum) { return sum / scale; }, sums);
  while (k--) sums = column_sums(b, sums.data);
  return std::pow(scale, R(1) / p) * std::pow(largest(sums), R(1) / p);
}

template <class T> bool is_triangular(const Matrix<T>& a) {
  bool below = false, above = false;
  for (int i = 0; i < a.rows && !(below && above); ++i)
    for (int j = 0; j < i; ++j) below |= a(i, j) != T(0), above |= a(j, i) != T(0);
  return !(below && above);
}

template <class T> struct Pade {
  using R = Real<T>;
  int degree, squarings;
  Dense<T> x;
  Powers<T> powers;
  Dense<T> w, r;
  LU<T> lu;

  // A must have a finite norm.
  static Pade of(const Matrix<T>& a, bool is_adaptive) {
    R norm = one_norm(a);
    int most = int(std::max<R>(0, std::ceil(std::log2(norm / theta)))), degree = 13;
    bool may_lower = is_adaptive && std::find(a.data, a.data + a.size(), T(0)) == a.data + a.size();
    auto lower = [&](int m, R size) {
      if (may_lower && std::pow(size, 2 * m) * std::pow(coefficient(m, m), 2) <= epsilon<T> / 2)
        degree = std::min(degree, m);
    };
    lower(5, norm), lower(3, norm);
    auto x = std::ldexp(R(1), -most) * a, x2 = x * x;
    auto x4 = degree > 3 ? x2 * x2 : zeros_like(x), x6 = degree > 5 ? x4 * x2 : zeros_like(x);

    R growth = std::max({root_of_norm(8, x4, x4, 1), root_of_norm(10, x4, x6, 1), root_of_norm(6, x, x, 5) / 16});
    R may_spare = std::min(most, std::numeric_limits<R>::max_exponent / 8);
    int spared = int(std::max<R>(0, std::min(may_spare, std::floor(std::log2(theta / growth)))));
    R k = std::ldexp(R(1), spared);
    if (may_lower) lower(7, k * std::max(growth, root_of_norm(4, x4, x4, 0)));
    if (spared) x = k * x, x2 = (k * k) * x2, x4 = (k * k * k * k) * x4, x6 = (k * k * k * k * k * k) * x6;

    Powers<T> powers{std::move(x2), std::move(x4), std::move(x6)};
    auto even = [&](int j) {
      auto low = powers.combine(degree, j + 2);
      if (degree > 7) low = plus_product(std::move(low), powers.x6, powers.combine(degree, j + 8));
      return shifted(std::move(low), R(coefficient(degree, j)));
    };
    auto w = even(1), u = x * w;
    auto lu = LU<T>::of(even(0) - u);
    auto r = shifted(lu.solve(R(2) * u), R(1));
    return {degree, most - spared, std::move(x), std::move(powers), std::move(w), std::move(r), std::move(lu)};
  }

  // The change in R along E.
  Dense<T> derivative(const Matrix<T>& e) const {
    const Powers<T>& p = powers;
    Powers<T> m;
    m.x2 = two_products(x, e, e, x);
    m.x4 = degree > 3 ? two_products(p.x2, m.x2, m.x2, p.x2) : zeros_like(e);
    m.x6 = degree > 5 ? two_products(p.x4, m.x2, m.x4, p.x2) : zeros_like(e);
    auto even = [&](int j) {
      auto low = m.combine(degree, j + 2);
      if (degree <= 7) return low;
      return low + two_products(p.x6, m.combine(degree, j + 8), m.x6, p.combine(degree, j + 8));
    };
    auto dv = even(0), du = two_products(x, even(1), e, w);
    return lu.solve(plus_product(du + dv, du - dv, r));
  }

  // The exponential. `step` sees each R before it is squared, and its square.
  template <class F> Dense<T> square(F step) const {
    bool is_known = is_triangular(x);
    auto refresh = [&](Dense<T> y, int done) {
      for (int i = 0; is_known && i < y.rows; ++i) y(i, i) = std::exp(x(i, i) * std::ldexp(R(1), done));
      return y;
    };
    auto y = refresh(Matrix<T>(r), 0);
    for (int done = 0; done < squarings; ++done) {
      if (done >= (std::numeric_limits<R>::digits - 1) * 3 / 4 && !is_known) {
        R small = std::exp(std::ldexp(std::log(std::numeric_limits<R>::min()), done - squarings));
        R limit = std::min<R>(small, 0.5) / y.rows;
        y = each([=](T z) { return magnitude(z) > limit ? T(not_a_number<T>) : z; }, y);
      }
      auto next = refresh(y * y, done + 1);
      step(y, next);
      y = std::move(next);
    }
    return y;
  }

  // The exponential, and its change along E.
  std::pair<Dense<T>, Dense<T>> frechet(const Matrix<T>& e) const {
    auto l = derivative(e);
    auto y = square([&](auto& z, auto&) { l = R(0.5) * two_products(z, l, l, z); });
    return {std::move(y), std::move(l)};
  }
};

// Entries between -1 and 1 with no pattern.
template <class T> Dense<T> scattered(int n, int seed) {
  return Dense<T>::of(n, n, [=](Index i) { return T(std::sin(double(i + seed) * (i + 1))); });
}

// Whether the value and the derivative change when they are computed with other rounding errors.
template <class T> std::pair<bool, bool> differences(const Matrix<T>& a, const Pade<T>& pade, bool is_adaptive) {
  auto e = scattered<T>(a.rows, 1);
  auto [y, l] = pade.frechet(e);
  Real<T> tolerance = std::pow(epsilon<T>, 0.2);
  auto differ = [=](const Matrix<T>& again, const Matrix<T>& z) {
    return !(largest(again - z) < tolerance * largest(z) + std::numeric_limits<Real<T>>::min() / epsilon<T>);
  };
  bool value = false, slope = false;
  for (int seed = 2; seed < 6 && !value; ++seed) {
    auto moved = each([](T z, T k) { return z + 2 * epsilon<T> * k * z; }, a, scattered<T>(a.rows, seed));
    if (!std::isfinite(one_norm(moved))) return {true, true};
    auto [y_again, l_again] = Pade<T>::of(moved, is_adaptive).frechet(e);
    value |= differ(y_again, y), slope |= differ(l_again, l);
  }
  return {value, value || slope};
}

template <class T> using Double = std::conditional_t<is_complex<T>, std::complex<double>, double>;

template <class U, class T> Dense<U> converted(const Matrix<T>& a) { return each([](T z) { return U(z); }, a); }

template <class T> struct Exponential {
  using R = Real<T>;
  Pade<T> pade;
  Dense<T> y;
  bool is_lost = false, is_slope_lost = false;

  // Single precision need not measure a doubtful result: it computes it again in double precision.
  // Then R is NaN, which tells `expm_frechet` to do the same.
  Exponential(const Matrix<T>& a, bool is_adaptive, bool is_checked) : pade(Pade<T>::of(a, is_adaptive)) {
    R excess = root_of_norm(6, pade.x, pade.x, 5) / (theta * std::sqrt(R(a.rows)));
    R cancellation = std::max<R>(1, excess * excess * excess);
    y = pade.square([&](auto& r, auto& square) {
      auto ratios = each([](R terms, R sum) { return terms / std::max(sum, std::numeric_limits<R>::min()); },
                         column_sums(r, column_sums(r).data), column_sums(square));
      cancellation *= std::max<R>(1, largest(ratios) / std::sqrt(R(a.rows)));
    });
    R growth = std::ldexp(cancellation, pade.squarings) * std::sqrt(epsilon<T>);
    if (!(cancellation > 4 && growth > 1) || is_triangular(a)) return;
    if constexpr (sizeof(R) < sizeof(double)) {
      Exponential<Double<T>> wide(converted<Double<T>>(a), is_adaptive, is_checked);
      y = converted<T>(wide.y), pade.r = not_a_number<T> * pade.r;
      is_lost = wide.is_lost, is_slope_lost = wide.is_slope_lost;
    } else if (is_checked) {
      std::tie(is_lost, is_slope_lost) = differences(a, pade, is_adaptive);
    }
  }
};

// Results: the exponential, 1 or NaN for its derivatives, and the fields of `Pade`.
template <class T> void exponential(Call& call) {
  using R = Real<T>;
  auto a = call.operand<T>(0);
  if (!std::isfinite(one_norm(a))) return call.fail();
  auto [pade, y, is_lost, is_slope_lost] = Exponential<T>(a, call.flag("adaptive"), call.flag("checked"));
  if (is_lost) return call.fail();

  copy_to(call.result<T>(0), y);
  call.result<R>(1)[0] = is_slope_lost ? not_a_number<T> : 1;
  call.result<R>(2)[0] = pade.degree, call.result<R>(3)[0] = pade.squarings;
  int i = 4;
  for (auto* m : {&pade.x, &pade.powers.x2, &pade.powers.x4, &pade.powers.x6, &pade.w, &pade.r, &pade.lu.columns})
    copy_to(call.result<T>(i++), *m);
  copy_to(call.result<int>(i), pade.lu.pivots);
  auto permutation = call.result<int>(i + 1);
  std::iota(permutation.data, permutation.data + a.rows, 0);
  for (int k = 0; k < a.rows; ++k) std::swap(permutation[k], permutation[pade.lu.pivots[k]]);
}
THUNKS_KERNEL(exponential);

// Operands: E, the fields of `Pade`, and A.
template <class T> void expm_frechet(Call& call) {
  using R = Real<T>;
  R degree = call.operand<R>(1)[0], squarings = call.operand<R>(2)[0];
  if (!(0 < degree && degree <= 13 && 0 <= squarings && squarings <= std::numeric_limits<R>::max_exponent))
    return call.fail();
  auto m = [&](int i) { return call.operand<T>(i); };
  if (!is_finite(m(8)) && sizeof(R) < sizeof(double) && is_finite(m(11))) {
    auto wide = Pade<Double<T>>::of(converted<Double<T>>(m(11)), false);
    return copy_to(call.result<T>(0), converted<T>(wide.frechet(converted<Double<T>>(m(0))).second));
  }
  Pade<T> pade{int(degree), int(squarings), m(3), {m(4), m(5), m(6)}, m(7), m(8), {m(9), call.operand<int>(10)}};
  copy_to(call.result<T>(0), pade.frechet(m(0)).second);
}
THUNKS_KERNEL(expm_frechet);

}  // namespace
}  // namespace thunks
