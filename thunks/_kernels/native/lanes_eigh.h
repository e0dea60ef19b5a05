// The symmetric eigendecomposition of small matrices: Householder's reduction, and the implicit QL
// iteration (Golub and Van Loan, "Matrix Computations", section 8.3).
//
// A program may rely on the vectors' signs. So every choice that sets a sign is made as LAPACK makes
// it up to n = 25, in sytd2, steqr, lartg and laev2.
#pragma once

#include "lanes.h"

namespace thunks {
namespace {

constexpr int largest_by_ql = 25;

// Squares of the numbers between `small` and `large` are in range, with room for sums.
template <class T> struct Range {
  static constexpr T eps = std::numeric_limits<T>::epsilon() / 2, tiny = std::numeric_limits<T>::min();
  static constexpr T large = sizeof(T) == 4 ? 0x1p56 : 0x1p504, small = sizeof(T) == 4 ? 0x1p-48 : 0x1p-480;
};

template <class E> INLINE E larger(E x, E y) { return x > y ? x : y; }

// √(x² + y²) with the sign of x, for x and y that are not large.
template <class E> INLINE E signed_length(E x, E y) {
  constexpr auto small = Range<Number<E>>::small, lift = Range<Number<E>>::large / small;
  auto is_small = larger(magnitude(x), magnitude(y)) < small;
  E up = is_small ? all<E>(lift) : all<E>(1), down = is_small ? all<E>(1 / lift) : all<E>(1);
  return root((x * up) * (x * up) + (y * up) * (y * up)) * (x < 0 ? -down : down);
}

// A = Q T Qᵀ, from the upper triangle. T has the diagonal d, and e beside it. Q is a product of
// reflections I - τ v vᵀ, and row k of `a` is left with τ and then v.
template <class E> void tridiagonalize(View<E> a, E* d, E* e) {
  int n = a.rows;
  for (int k = 0; k < n; ++k) {
    E *v = &a(k, 0), *w = d, one = all<E>(1), peak{}, sum{};
    d[k] = v[k], v[k] = E{};
    if (k + 1 == n) break;
    E first = v[k + 1];
    for (int j = k + 2; j < n; ++j) peak = larger(magnitude(v[j]), peak);
    auto is_done = peak == 0;
    peak = larger(larger(magnitude(first), peak), all<E>(Range<Number<E>>::tiny));
    for (int j = k + 1; j < n; ++j) v[j] /= peak, sum += v[j] * v[j];
    E length = first < 0 ? -root(sum) : root(sum), head = is_done ? one : v[k + 1] + length;
    E tau = v[k] = is_done ? E{} : head / length;
    e[k] = is_done ? first : -length * peak;
    v[k + 1] = one, w[k + 1] = E{};
    for (int j = k + 2; j < n; ++j) v[j] /= head, w[j] = E{};

    // With w = τ A v - (τ² vᵀ A v / 2) v, the rest of A loses v wᵀ + w vᵀ.
    E form{};
    for (int i = k + 1; i < n; ++i) {
      E *row = &a(i, 0), x = v[i], dot = w[i] + row[i] * x;
      for (int j = i + 1; j < n; ++j) dot += row[j] * v[j], w[j] += row[j] * x;
      w[i] = tau * dot, form += w[i] * x;
    }
    for (int i = k + 1; i < n; ++i) w[i] -= tau * form / 2 * v[i];
    for (int i = k + 1; i < n; ++i) {
      E *row = &a(i, 0), x = v[i], y = w[i];
      for (int j = i; j < n; ++j) row[j] -= x * w[j] + y * v[j];
    }
  }
}

// Z = Qᵀ, from what `tridiagonalize` left.
template <class E> void multiply_reflections(View<E> z, View<E> a) {
  int n = a.rows;
  fill(z, 0);
  for (int i = 0; i < n; ++i) z(i, i) = all<E>(1);
  for (int k = n - 3; k >= 0; --k)
    for (int i = k + 1; i < n; ++i) {
      E *row = &z(i, 0), *v = &a(k, 0), dot{};
      for (int j = k + 1; j < n; ++j) dot += row[j] * v[j];
      dot *= v[k];
      for (int j = k + 1; j < n; ++j) row[j] -= dot * v[j];
    }
}

// One lane's way through its tridiagonal matrix, a block at a time. A block is turned round if its
// small end is not on top, so that all lanes sweep in one direction. The rows of z are the vectors.
template <class E> struct Progress {
  using T = Number<E>;
  using R = Range<T>;

  E *diagonal, *beside;
  View<E> z;
  int l;
  int first = 0, last = -1;  // of the block
  int top = 0, bottom = 0;   // of the part that the next sweep works on
  bool is_turned = false;
  T scale = 1;

  T& d(int i) const { return lane(diagonal[i], l); }
  T& e(int i) const { return lane(beside[i], l); }

  // Moves on to the next part that needs a sweep, or returns false if there is none.
  bool advance() {
    for (;; top = bottom + 1) {
      if (top > last && !next_block()) return false;
      for (bottom = top; bottom < last && !is_negligible(bottom);) ++bottom;
      e(bottom) = 0;
      if (bottom > top + 1) return true;
      if (bottom > top) solve_pair(is_turned ? bottom : top, is_turned ? top : bottom);
    }
  }

  // Ascending, by selection.
  void sort() {
    for (int i = 0; i < z.rows; ++i) {
      int least = i;
      for (int j = i + 1; j < z.rows; ++j) least = d(j) < d(least) ? j : least;
      std::swap(d(i), d(least)), swap_rows(z, i, least, l);
    }
  }

 private:
  bool is_negligible(int i) const {
    return e(i) * e(i) <= R::eps * R::eps * std::abs(d(i)) * std::abs(d(i + 1)) + R::tiny;
  }

  // Restores the finished block, and finds the next. One whose squares would underflow is scaled.
  bool next_block() {
    if (is_turned) turn_round();
    if (scale != 1) multiply(1 / scale);
    is_turned = false, scale = 1;
    if (last + 1 == z.rows) return false;
    top = first = ++last;
    T peak = std::abs(d(first));
    for (; last + 1 < z.rows; ++last) {
      T off = std::abs(e(last)), next = std::abs(d(last + 1)), here = std::abs(d(last));
      if (off <= R::eps * larger(here, next) && off <= std::sqrt(here) * std::sqrt(next) * R::eps) break;
      peak = larger(peak, larger(off, next));
    }
    if (0 < peak && peak < R::small / R::eps / 2)
      multiply(scale = std::ldexp(T(1), -std::ilogb(larger(peak, 4 * R::tiny))));
    if ((is_turned = std::abs(d(last)) < std::abs(d(first)))) turn_round();
    return true;
  }

  void multiply(T factor) {
    for (int i = first; i <= last; ++i) d(i) *= factor, e(i) *= factor;
  }

  void turn_round() {
    for (int i = first, j = last; i < j; ++i, --j)
      std::swap(d(i), d(j)), std::swap(e(i), e(j - 1)), swap_rows(z, i, j, l);
  }

  // Diagonalizes a 2 x 2 part. Row i gets the eigenvalue of the larger magnitude.
  void solve_pair(int i, int j) {
    T p = d(i), q = d(j), off = e(top), spread = signed_length(p - q, 2 * off);
    T outer = (p + q + (p + q < 0 ? -1 : 1) * std::abs(spread)) / 2;
    if (std::abs(p) > std::abs(q)) d(j) = p / outer * q - off / outer * off;
    else d(j) = q / outer * p - off / outer * off;
    d(i) = outer, e(top) = 0;
    T tangent = -2 * off / (p - q + spread), s = 1 / std::sqrt(1 + tangent * tangent), c = tangent * s;
    if (tangent == -1) c = -c, s = -s;
    if ((p + q < 0) == (p - q < 0)) std::swap(c, s), c = -c;
    for (int k = 0; k < z.cols; ++k) {
      T &x = lane(z(i, k), l), &y = lane(z(j, k), l), turned = c * x + s * y;
      y = c * y - s * x, x = turned;
    }
  }
};

// Diagonalizes T, and rotates the rows of z with it. Each lane that does not converge gets NaN.
template <class E> void iterate(E* d, E* e, View<E> z) {
  constexpr int count = lanes<E>;
  Progress<E> progress[count];
  for (int l = 0; l < count; ++l) progress[l] = {d, e, z, l};
  auto vectors = z.wide();
  for (int sweep = 0;; ++sweep) {
    E one = all<E>(1), top{}, bottom{}, d0{}, d1{}, e0 = one, g{};
    int highest = z.rows, lowest = 0;
    for (int l = 0; l < count; ++l) {
      auto& p = progress[l];
      if (!p.advance()) continue;
      if (sweep == 30 * z.rows) {
        spoil(View<E>{d, 0, 1, 1, z.rows}, l), spoil(z, l);
        continue;
      }
      lane(top, l) = p.top, lane(bottom, l) = p.bottom, lane(g, l) = p.d(p.bottom);
      lane(d0, l) = p.d(p.top), lane(d1, l) = p.d(p.top + 1), lane(e0, l) = p.e(p.top);
      highest = std::min(highest, p.top), lowest = std::max(lowest, p.bottom);
    }
    if (!lowest) break;

    // Wilkinson's shift starts a bulge at the bottom, and rotations chase it to the top.
    E half = (d1 - d0) / 2, s = one, c = one, change{};
    E length = magnitude(signed_length(half, e0));
    g += e0 / (half + ((half == 0 ? e0 : half) < 0 ? -length : length)) * e0 - d0;
    for (int i = lowest - 1; i >= highest; --i) {
      E row = all<E>(i), f = s * e[i], b = c * e[i], r = signed_length(g, f);
      auto is_inside = (row >= top) & (row < bottom), turns = is_inside & (r != 0);
      c = turns ? g / r : one, s = turns ? f / r : E{};
      e[i + 1] = (is_inside & (row + 1 < bottom)) ? r : e[i + 1];
      E lower = d[i + 1] - change;
      r = (d[i] - lower) * s + 2 * c * b;
      change = s * r, g = is_inside ? c * r - b : g;
      d[i + 1] = lower + change, e[i] = (is_inside & (row == top)) ? g : e[i];
      for (int k = 0; k < vectors.cols; ++k) {
        auto x = vectors(i, k), y = vectors(i + 1, k);
        vectors(i, k) = c * x - s * y, vectors(i + 1, k) = s * x + c * y;
      }
      s = is_inside ? s : one;
    }
    d[highest] -= change;
  }
  for (auto& p : progress) p.sort();
}

template <class E> void heevd(Group<E>& g) {
  using R = Range<Number<E>>;
  bool vectors = g.flags[0];
  auto a = g.copy(0), d = g.space(1, a.rows), e = g.space(1, a.rows), z = g.space(a.rows, vectors * a.rows);
  int n = a.rows;
  E peak{}, poison{};  // which stays zero only if the matrix is finite
  for (int i = 0; i < n; ++i)
    for (int j = i; j < n; ++j) {
      E x = a(i, j), y = a(j, i);
      x = a(i, j) = x == y ? x : x / 2 + y / 2;
      peak = larger(magnitude(x), peak), poison += x * 0;
    }
  E factor = peak > R::large ? all<E>(1 / R::large / 65536) : peak < R::small ? all<E>(R::large) : all<E>(1);
  for (int i = 0; i < n; ++i)
    for (int j = i; j < n; ++j) a(i, j) = poison == 0 ? a(i, j) * factor : E{};

  fill(e, 0);
  tridiagonalize(a, d.data, e.data);
  if (vectors) multiply_reflections(z, a);
  iterate(d.data, e.data, z);
  for (int i = 0; i < n; ++i) d(0, i) /= factor;
  for (int l = 0; l < lanes<E>; ++l)
    if (lane(poison, l) != 0) spoil(d, l), spoil(z, l);
  g.write(0, d);
  if (vectors) g.write(1, z.t());
}

}  // namespace
}  // namespace thunks
