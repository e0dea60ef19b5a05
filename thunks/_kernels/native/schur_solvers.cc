// Sylvester equations, square roots and logarithms in Schur form.
#include "schur_solvers.h"

namespace thunks {
namespace {

template <class T> void trsyl(Call& call) {
  auto a = call.operand<T>(0), b = call.operand<T>(1), x = call.result<T>(0, 2);
  if (!is_finite(a) || !is_finite(b)) return call.fail();
  Sylvester<T> solve{call.flag("discrete") ? call.scratch<T>(x.size()) : nullptr, -1};
  solve(whole(a), whole(b), whole(x));
}
THUNKS_KERNEL(trsyl);

// The corner of the root solves R₁₁ R₁₂ + R₁₂ R₂₂ = T₁₂.
template <class T> void take_root(Block<T> t, Sylvester<T> solve) {
  if (!t.is_atom()) {
    auto head = t.head(), tail = t.tail(), corner = t.corner();
    take_root(head, solve), take_root(tail, solve);
    solve(head, tail, corner);
  } else if (t.rows == 1) {
    t(0, 0) = std::sqrt(T(0) + t(0, 0));  // the sum turns an imaginary part of -0 into +0
  } else if constexpr (!is_complex<T>) {  // [[a, b], [c, a]] has the eigenvalues a ± i √(-b c)
    T imaginary = std::sqrt(std::abs(t(0, 1))) * std::sqrt(std::abs(t(1, 0)));
    t(0, 0) = t(1, 1) = std::sqrt(std::complex<T>(t(0, 0), imaginary)).real();
    t(0, 1) /= 2 * t(0, 0), t(1, 0) /= 2 * t(0, 0);
  }
}

template <class T> void trsqrt(Call& call) {
  auto r = call.result<T>(0, 0);
  if (!is_finite(r)) return call.fail();
  Real<T> peak = 0;
  for (Index i = 0; i < r.size(); ++i) peak = std::max(peak, std::abs(r[i]));
  take_root(whole(r), {nullptr, r.rows * std::numeric_limits<Real<T>>::epsilon() * peak});
  if (!is_finite(r)) call.fail();
}
THUNKS_KERNEL(trsqrt);

// The logarithm of a Schur form by Gregory's series, step for step as in linalg/_logm.py.
template <class T> struct Logarithm {
  using R = Real<T>;
  Dense<std::complex<R>> logs;  // of the eigenvalues
  int count = 0;                // of the roots
  Dense<T> inverse, y;

  static T narrowed(std::complex<R> z) {
    if constexpr (is_complex<T>) return z;
    else return z.real();
  }

  // Takes roots until they are near I, and shows each to `step`. False if there is no logarithm.
  template <class F> bool prepare(Dense<T> r, F step) {
    int n = r.rows;
    logs = {1, n};
    for (int i = 0; i < n; ++i) {
      std::complex<R> value = r(i, i);
      for (int j : {i - 1, i + 1})
        if (!is_complex<T> && 0 <= j && j < n)
          value += std::complex<R>(0, std::sqrt(std::abs(r(i, j))) * std::sqrt(std::abs(r(j, i))));
      logs[i] = std::log(std::complex<R>(value.real(), value.imag() + 0));  // -0 becomes +0
    }
    for (; is_finite(logs) && is_finite(r); ++count) {
      Dense<T> z = Matrix<T>(r);
      for (int i = 0; i < n; ++i) {  // exp(w) - 1, where subtracting from the diagonal would cancel
        std::complex<R> w = logs[i] * std::ldexp(R(1), -count);
        R rise = std::expm1(w.real()), s = std::sin(w.imag() / 2), c = std::cos(w.imag() / 2);
        z(i, i) = narrowed({rise - 2 * s * s * (rise + 1), 2 * s * c * (rise + 1)});
      }
      if (Dense<T> z2; one_norm(z) <= 1 && (z2 = z * z, one_norm(z2 * z2) <= R(1) / 256)) {
        inverse = thunks::inverse(shifted<T>(Matrix<T>(z), 2));
        y = inverse * z;
        return true;
      }
      take_root(whole(r), {nullptr, -1});
      step(r);
    }
    return false;
  }

  // 2 (Y + Y³ / 3 + ...), for a matrix or for a `Dual`.
  template <class M> static M series(const M& y) {
    M y2 = y * y, y4 = y2 * y2, y6 = y4 * y2;
    int last = sizeof(R) == 8 ? 25 : 13;
    M total = R(1) / last * y6;
    for (int k = last - 6;; k -= 6) {
      total = shifted(total + R(1) / (k + 2) * y2 + R(1) / (k + 4) * y4, R(1) / k);
      if (k == 1) return R(2) * (y * total);
      total = y6 * total;
    }
  }
};

// A matrix and its change.
template <class T> struct Dual {
  Dense<T> x, dx;

  Dual operator+(const Dual& b) const { return {x + b.x, dx + b.dx}; }
  Dual operator*(const Dual& b) const { return {x * b.x, plus_product(x * b.dx, dx, b.x)}; }
  friend Dual operator*(Real<T> k, const Dual& b) { return {k * b.x, k * b.dx}; }
  friend Dual shifted(Dual b, Real<T> k) { return {shifted(std::move(b.x), k), std::move(b.dx)}; }
};

template <class T> void trlog(Call& call) {
  Logarithm<T> log;
  if (!log.prepare(call.operand<T>(0), [](Matrix<T>) {})) return call.fail();
  auto x = std::ldexp(Real<T>(1), log.count) * log.series(log.y);
  if (!is_finite(x)) return call.fail();
  for (int i = 0; i < x.rows; ++i) x(i, i) = log.narrowed(log.logs[i]);
  copy_to(call.result<T>(0), x);
}
THUNKS_KERNEL(trlog);

template <class T> void trlog_derivative(Call& call) {
  Logarithm<T> log;
  Dense<T> e = call.operand<T>(1);
  auto step = [&](Matrix<T> root) {
    e = Real<T>(2) * e;
    Sylvester<T>{nullptr, -1}(whole(root), whole(root), whole(e));
  };
  if (!log.prepare(call.operand<T>(0), step)) return call.fail();
  auto dy = Real<T>(2) * (log.inverse * e * log.inverse);
  copy_to(call.result<T>(0), log.series(Dual<T>{std::move(log.y), std::move(dy)}).dx);
}
THUNKS_KERNEL(trlog_derivative);

}  // namespace
}  // namespace thunks
