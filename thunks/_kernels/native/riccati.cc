// Riccati equations by doubling, step for step as in linalg/_stabilizing.py.
#include "doubling.h"

namespace thunks {
namespace {

template <class T> Dense<T> hermitian_part(const Matrix<T>& a) { return Real<T>(0.5) * (a + adjoint(a)); }
template <class T> Dense<T> congruent(const Matrix<T>& x, const Matrix<T>& e) { return adjoint(e) * x * e; }
template <class T> Dense<T> solve(const Matrix<T>& a, Dense<T> b) { return LU<T>::of(a).solve(std::move(b)); }

// The sum of |aᵢⱼ bⱼᵢ|.
template <class T> Real<T> trace_terms(const Matrix<T>& a, const Matrix<T>& b) {
  Real<T> sum = 0;
  for (int i = 0; i < a.rows; ++i)
    for (int j = 0; j < a.cols; ++j) sum += magnitude(a(i, j) * b(j, i));
  return sum;
}

template <class T> struct System {
  using R = Real<T>;
  Matrix<T> a, b, q, r, e, s;
  bool discrete, has_e, has_s;
  Dense<T> bh = adjoint(b), sh = adjoint(s), undo_e = has_e ? inverse<T>(e) : Dense<T>();

  Dense<T> over_e(Dense<T> x) const { return has_e ? x * undo_e : std::move(x); }
  Dense<T> between_e(Dense<T> x) const { return has_e ? congruent(x, undo_e) : std::move(x); }
  Dense<T> times_e(const Matrix<T>& x) const { return has_e ? x * e : Dense<T>(x); }

  Dense<T> gain(const Matrix<T>& x) const {
    auto bx = bh * x;
    return discrete ? solve(r + bx * b, bx * a + sh) : solve(r, times_e(bx) + sh);
  }

  Dense<T> residual(const Matrix<T>& x, const Matrix<T>& k) const {
    if (!discrete) {
      auto xe = times_e(x), ex = adjoint(xe), linear = ex * a;
      return linear + adjoint(linear) + q - (ex * b + s) * k;
    }
    auto cost = q + congruent(r, k);
    if (has_s) cost = cost - R(2) * hermitian_part(s * k);
    return congruent(x, a - b * k) - (has_e ? congruent(x, e) : Dense<T>(x)) + cost;
  }

  // The limit of doubling, or nothing.
  Dense<T> doubled(int limit) const {
    auto g = b * solve<T>(r, Matrix<T>(bh));
    Dense<T> f = a, h = q;
    if (has_s) {
      auto k = solve<T>(r, Matrix<T>(sh));
      f = a - b * k, h = q - s * k;
    }
    f = over_e(std::move(f)), h = between_e(std::move(h));
    if (!discrete) {
      R shift = std::sqrt(2 * (trace_terms(f, f) + trace_terms(g, h)) / a.rows);
      auto moved = shifted(std::move(f), -shift), z = inverse<T>(Matrix<T>(moved)), hz = h * z;
      auto w = 2 * shift * inverse(adjoint(moved) + hz * g);
      f = shifted(adjoint(w), 1), g = z * g * w, h = w * hz;
    }
    auto step = [&] {
      auto w = inverse(shifted(g * h, 1)), wf = w * f;
      multiply(f * (w * g), f, true, g, true);
      multiply(adjoint(f), h * wf, true, h);
      f = f * wf;
    };
    if (converge(step, [&] { return squared_norm(f) / a.rows; }, limit) < 0) return {};
    return hermitian_part(h);
  }
};

// Fᴴ Y + Y F = C, or Fᴴ Y F - Y = C, by the series. `steps` is negative unless F is stable.
template <class T> struct Lyapunov {
  Dense<T> ratio, shifted_inverse;
  Real<T> total = 0;
  int steps = -1;

  Lyapunov(const Matrix<T>& f, bool discrete, int limit) : ratio(adjoint(f)) {
    if (!discrete) {
      T mean = 0;
      for (int i = 0; i < f.rows; ++i) mean += f(i, i) / Real<T>(f.rows);
      if (!((total = 2 * std::real(mean)) < 0)) return;
      for (int i = 0; i < f.rows; ++i) ratio(i, i) += mean;
      shifted_inverse = inverse(1 / total * ratio);
      ratio = shifted(Real<T>(-1) * shifted_inverse, 1);
    }
    steps = Series<T>{ratio, ratio, 'C'}.prepare(Matrix<T>(ratio), {}, limit);
  }

  // With `swapped`, F and Fᴴ change places.
  Dense<T> solve(const Matrix<T>& c, bool swapped) const {
    auto side = [=](const Matrix<T>& m) { return swapped ? adjoint(m) : Dense<T>(m); };
    auto z = side(shifted_inverse), p = side(ratio);
    auto first = total ? first_term(z, c, z, 'C', T(total)) : Real<T>(-1) * c;
    return Series<T>{p, p, 'C'}.sum(std::move(first), steps);
  }
};

// Results: X and the closed loop. `digits` counts the bits of an input that was less precise.
template <class T> void riccati_by_doubling(Call& call) {
  using R = Real<T>;
  auto m = [&](int i) { return call.operand<T>(i); };
  bool discrete = call.flag("discrete");
  System<T> system{m(0), m(1), m(2), m(3), m(4), m(5), discrete, bool(call.flag("has_e")), bool(call.flag("has_s"))};
  auto x = system.doubled(call.flag("limit"));
  if (!x.data) return call.fail();
  auto k = system.gain(x);
  Lyapunov<T> lyapunov(system.over_e(system.a - system.b * k), discrete, call.flag("limit"));
  if (lyapunov.steps < 0) return call.fail();
  auto change = hermitian_part(lyapunov.solve(system.between_e(system.residual(x, k)), false));
  auto units = Dense<R>::of(1, x.rows, [&](Index i) { return std::sqrt(magnitude(x(i, i))); });
  R tolerance = std::pow(epsilon<T>, R(0.75));
  for (int i = 0; i < x.rows; ++i)
    for (int j = 0; j < x.rows; ++j)
      if (!(magnitude(change(i, j)) <= tolerance * units[i] * units[j])) return call.fail();

  x = x - change, k = system.gain(x);
  auto f = system.over_e(system.a - system.b * k);
  if (R size = largest(x); call.flag("digits") && size > 0) {  // `_is_accident`
    auto unit = 1 / size * x, p = lyapunov.solve(unit, true);
    auto dah = adjoint(discrete ? unit * f * p : unit * p);
    if (system.has_e) dah = system.undo_e * dah;
    R moved = trace_terms(system.a, dah) + trace_terms(system.b, k * dah);
    if (std::ldexp(4 * moved, -call.flag("digits")) > squared_norm(unit)) return call.fail();
  }
  copy_to(call.result<T>(0), x), copy_to(call.result<T>(1), f);
}
THUNKS_KERNEL(riccati_by_doubling);

}  // namespace
}  // namespace thunks
