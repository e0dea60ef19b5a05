// The decisions about pairs of near values, as linalg/_guard.py and _rewrite/_ties define them. XLA
// would take a second to compile them for each decomposition, although they seldom run.
#include "kernel.h"

namespace thunks {
namespace {

constexpr int kTie = 16, kZero = 4;

template <class X, class R> X over(X x, R y) { return y == 0 ? X(0) : x / y; }

// The largest entry times the root of how many are as large.
template <class R> struct Norm {
  R peak = 0, squares = 0;
  void add(R x) {
    if (x <= peak) {
      squares += over(x, peak) * over(x, peak);
    } else {
      squares = 1 + squares * (peak / x) * (peak / x);
      peak = x;
    }
  }
  R value() const { return peak * std::sqrt(squares); }
};

// An entry of the table of differences, of that of sums, or of that of single values.
struct Pair {
  int table, i, j;
  template <class X> auto gap(X x) const { return table == 0 ? x[j] - x[i] : sum(x); }
  template <class X> auto sum(X x) const { return table == 2 ? x[j] : x[j] + x[i]; }
  bool is_mirrored() const { return table < 2 && i != j; }
};

template <class T> struct Spectrum {
  using R = Real<T>;
  static constexpr R eps = std::numeric_limits<R>::epsilon();
  const R* w;
  int n, tables;
  R top = std::max(std::abs(w[0]), std::abs(w[n - 1]));
  R reach = std::max(top, R(1)), unit = top > 0 ? top : 1;

  R width(int count) const { return count * std::sqrt(eps) / (2 * kTie) * reach; }

  // `errors` is the sum of those of the pair's values.
  bool ties(Pair p, R errors) const {
    if (p.i == p.j && (p.table == 0 || (p.table == 1 && !is_complex<T>))) return false;
    return std::abs(p.gap(w)) <= (p.table == 0 ? kTie : p.table * kZero) * errors;
  }
  bool is_near(Pair p, R width) const { return ties(p, p.table == 2 ? width : 2 * width); }
};

// Three operands: K of `eigh`, or J, K and the part outside the span of U of `svd`.
template <class T> struct Coordinates {
  Matrix<T> j, k, outside;
  int tables;
  Coordinates(Call& call, int first)
      : j(call.operand<T>(first)), k(call.operand<T>(first + 1)),
        outside(call.operand<T>(first + 2)), tables(call.flag("tables")) {}

  T numerator(Pair p) const {
    if (p.table == 2) return outside(p.i, p.j);
    auto at = [&](int r, int c) {
      return tables == 1 ? j(r, c) : p.table == 0 ? j(r, c) + k(r, c) : j(r, c) - k(r, c);
    };
    return (at(p.i, p.j) - conjugate(at(p.j, p.i))) / Real<T>(2);
  }

  Real<T>* sizes(Call& call) const {
    auto *sums = call.scratch<Real<T>>(j.cols), *peaks = call.scratch<Real<T>>(j.cols);
    std::fill_n(sums, j.cols, 0);
    for (int t = 0; t < tables; ++t) {
      auto x = t == 0 ? j : t == 1 ? k : outside;
      std::fill_n(peaks, x.cols, 0);
      for (int r = 0; r < x.rows; ++r)
        for (int c = 0; c < x.cols; ++c) peaks[c] = std::max(peaks[c], std::abs(x(r, c)));
      for (int c = 0; c < x.cols; ++c) sums[c] += peaks[c];
    }
    return sums;
  }

  // Of two entries that mirror each other, only one.
  template <class F> void for_pairs(F f) const {
    for (int t = 0; t < tables; ++t)
      for (int r = 0; r < (t == 2 ? outside.rows : j.rows); ++r)
        for (int c = t == 2 ? 0 : r; c < j.cols; ++c) f(Pair{t, r, c});
  }
};

template <class R> struct Magnitudes {
  const R* x;
  R operator[](int i) const { return std::abs(x[i]); }
};

// Operands: the coordinates, the values, their errors and their cotangents.
template <class T> void tie_alarm(Call& call) {
  using R = Real<T>;
  auto result = call.result<R>(0);
  result[0] = 0;
  Coordinates<T> k(call, 0);
  Spectrum<T> s{call.operand<R>(3).data, k.j.cols, k.tables};
  const R *errors = call.operand<R>(4).data, *dw = call.operand<R>(5).data;
  const R width = s.width(call.flag("width"));
  auto wide = [&](int i) { return std::max(errors[i], width); };
  bool is_crowded = k.tables > (is_complex<T> ? 1 : 2) && s.ties({2, 0, s.n - 1}, wide(s.n - 1));
  for (int i = 1; i < s.n; ++i) is_crowded |= s.ties({0, i - 1, i}, wide(i - 1) + wide(i));
  if (!is_crowded) return;
  R *weights = k.sizes(call), floor = std::sqrt(std::numeric_limits<R>::min()), worst = 0;
  Norm<R> norm;
  for (int i = 0; i < s.n; ++i) {
    weights[i] += std::abs(dw[i]) * std::max(std::abs(s.w[i]), floor);
    norm.add(std::abs(dw[i]));
  }
  bool is_used = false;
  k.for_pairs([&](Pair p) {
    if (s.ties(p, p.sum(errors))) return void(is_used |= p.sum(weights) > 0);
    R by_gap = over(R(1), std::abs(p.gap(s.w)));
    norm.add(std::abs(k.numerator(p)) * by_gap * (p.is_mirrored() ? std::sqrt(R(2)) : 1));
    worst = std::max(worst, p.sum(weights) * by_gap);
  });
  bool lenient = call.flag("lenient");
  R most = norm.value() * (lenient ? R(kTie) : R(0.5)) / std::sqrt(s.eps);
  if ((is_used && !lenient) || worst > most) call.fail();
}
THUNKS_KERNEL(tie_alarm);

// Operands: the coordinates and their rates of change; the values, their errors and their speeds;
// and their cotangents and its rates of change. Results: the terms of each table.
template <class T> void tie_terms(Call& call) {
  using R = Real<T>;
  Coordinates<T> k(call, 0), rates(call, 3);
  Spectrum<T> s{call.operand<R>(6).data, k.j.cols, k.tables};
  const R *errors = call.operand<R>(7).data, *speeds = call.operand<R>(8).data, *sizes = k.sizes(call);
  Magnitudes<R> heights{s.w}, slopes{call.operand<R>(9).data}, bends{call.operand<R>(10).data};
  const R eps = s.eps, width = s.width(call.flag("width")), largest = *std::max_element(sizes, sizes + s.n);
  const R loose = 4 / std::sqrt(eps), tight = 1 / std::cbrt(eps);
  Matrix<T> terms[3] = {};
  for (int t = 0; t < k.tables; ++t) terms[t] = call.result<T>(t);
  Norm<R> norm, doubts;
  bool is_lost = false;

  auto near_term = [&](Pair p, T numerator, R share) -> T {
    R signed_gap = p.gap(s.w), gap = std::abs(signed_gap), speed = p.gap(speeds), size = p.sum(sizes);
    T limit = over(rates.numerator(p), speed);
    bool is_tied = s.ties(p, p.sum(errors));
    R slope = std::max(p.sum(slopes), std::abs(limit)), wobble = gap == 0 ? 0 : gap * p.sum(bends);
    R drift = over(wobble, std::abs(speed)), length = over(slope * gap * s.unit, wobble);
    R noise = eps * (size + slope * (p.sum(heights) + std::min(length, s.reach)));
    R allowed = noise * (is_tied ? loose : tight) + 4 * gap * drift;
    if (std::abs(numerator - signed_gap * limit) <= allowed && 8 * gap * drift <= noise) return limit;
    if (!is_tied) return over(numerator, signed_gap);
    R faint = kTie * eps * largest * (p.table == 2 ? 1 : 2), scale = slope + over(size, s.top);
    is_lost |= !(std::abs(numerator) <= allowed + faint + 64 * gap * (slope + drift));
    bool has_digits = gap != 0 && noise / gap <= scale;
    doubts.add(share * (has_digits ? noise / gap : scale));
    return has_digits ? numerator / signed_gap : T(0);
  };

  for (int i = 0; i < s.n; ++i) norm.add(slopes[i]);
  k.for_pairs([&](Pair p) {
    R share = p.is_mirrored() ? std::sqrt(R(2)) : 1;
    T n = k.numerator(p), term = s.is_near(p, width) ? near_term(p, n, share) : over(n, p.gap(s.w));
    norm.add(share * std::abs(term));
    terms[p.table](p.i, p.j) = term;
    if (p.is_mirrored()) terms[p.table](p.j, p.i) = p.table == 0 ? conjugate(term) : -conjugate(term);
  });
  if (is_lost || !(doubts.value() <= kTie * std::sqrt(eps) * norm.value())) call.fail();
}
THUNKS_KERNEL(tie_terms);

template <class T> void safe_norm(Call& call) {
  auto x = call.operand<T>(0);
  Norm<Real<T>> norm;
  for (Index i = 0; i < x.size(); ++i) norm.add(std::abs(x[i]));
  call.result<Real<T>>(0)[0] = norm.value();
}
THUNKS_KERNEL(safe_norm);

// Operands: K, where it is noise, the sizes of its columns, the values' cotangents, the values and
// their errors. Results: the terms between ties, those to restore within them, and their doubts.
template <class T> void within_ties(Call& call) {
  using R = Real<T>;
  auto k = call.operand<T>(0), between = call.result<T>(0), restored = call.result<T>(1);
  auto is_noise = call.operand<bool>(1);
  auto doubts = call.result<R>(2);
  const R *sizes = call.operand<R>(2).data, *dw = call.operand<R>(3).data;
  const R *w = call.operand<R>(4).data, *errors = call.operand<R>(5).data;
  Spectrum<T> s{w, k.cols, 1};
  const R eps = s.eps, inf = std::numeric_limits<R>::infinity();
  const R peak = *std::max_element(sizes, sizes + s.n);
  auto is_zero = [&](int i) { return std::abs(w[i]) <= 2 * kZero * errors[i]; };
  auto scale = [&](int i) { return is_zero(i) || sizes[i] != 0 ? 0 : 1 / std::abs(w[i]); };
  auto height = [&](int i) { return std::real(k(i, i)); };
  auto rise = [&](int i) { return dw[i] * R((height(i) > 0) - (height(i) < 0)); };
  auto level = [&](int i) { return 4 * kTie * eps * sizes[i]; };
  auto fits = [&](int i) { return std::abs(height(i) - 2 * w[i] * dw[i]) <= level(i) && sizes[i] != 0; };

  for (int i = 0; i < s.n; ++i)
    for (int j = 0; j < s.n; ++j) {
      R gap = std::abs(w[j] - w[i]);
      T term = over((k(i, j) - conjugate(k(j, i))) / R(2), w[j] - w[i]);
      bool is_tied = gap <= kTie * (errors[i] + errors[j]);
      between(i, j) = is_tied ? 0 : term, restored(i, j) = 0, doubts(i, j) = 0;
      if (!is_tied || i == j) continue;

      R slope = std::abs(dw[i]) + std::abs(dw[j]), size = std::abs(term);
      bool is_faint = std::max(sizes[i], sizes[j]) <= kTie * eps * peak;
      R dropped = std::max(std::abs(dw[j] - dw[i]) - slope * gap * (scale(i) + scale(j)), R(0));
      if (is_faint) dropped += slope == 0 ? 0 : gap == 0 ? inf : size;
      else if (!is_noise(i, j) || !is_noise(j, i) || (sizes[i] == 0) != (sizes[j] == 0)) dropped += inf;

      R rounding = eps * (sizes[i] + sizes[j] + std::abs(dw[i] * w[i]) + std::abs(dw[j] * w[j]));
      R kept = gap == 0 ? inf : rounding / gap + std::sqrt(eps) * size, reach = slope * s.top;
      R slack = over(level(i), std::abs(w[i])) + over(level(j), std::abs(w[j]));
      R skew = std::abs(over(k(i, j), w[j]) - conjugate(over(k(j, i), w[i])));
      if (!(fits(i) && fits(j) && skew <= slack)) {
        R bound = over(eps * (reach <= peak ? reach : peak * over(peak, reach)), gap);
        R rate = over(rise(i) + rise(j), std::abs(height(i)) + std::abs(height(j)));
        R unexplained = std::abs(term - rate * (k(i, j) + conjugate(k(j, i))) / R(2));
        kept += is_faint || (is_zero(i) && is_zero(j)) ? inf : std::min(bound, unexplained);
      }
      if (kept < dropped) restored(i, j) = term;
      doubts(i, j) = std::min(kept, dropped);
    }
}
THUNKS_KERNEL(within_ties);

// Operands: vectors as columns, and the values. Reflects the vectors of each exact tie.
template <class T> void tie_reflection(Call& call) {
  using R = Real<T>;
  auto v = call.result<T>(0, 0);
  auto w = call.operand<R>(1);
  T* normal = call.scratch<T>(w.cols);
  const R tie = kTie * std::numeric_limits<R>::epsilon();
  for (int start = 0, end; start < w.cols; start = end) {
    for (end = start + 1; end < w.cols && std::abs(w[end] - w[end - 1]) <= tie * std::abs(w[end]);) ++end;
    if (end == start + 1) continue;
    R squares = 0;
    for (int c = start; c < end; ++c) {
      R length = R(1.5) + std::cos(R(2 * c + 1));
      squares += length * length;
      normal[c] = length;
      if constexpr (is_complex<T>) normal[c] = std::polar(length, R(c) * c);
      if (call.flag("conjugate")) normal[c] = conjugate(normal[c]);
    }
    for (int r = 0; r < v.rows; ++r) {
      T along = 0;
      for (int c = start; c < end; ++c) along += v(r, c) * normal[c];
      for (int c = start; c < end; ++c) v(r, c) -= 2 / squares * along * conjugate(normal[c]);
    }
  }
}
THUNKS_KERNEL(tie_reflection);

}  // namespace
}  // namespace thunks
