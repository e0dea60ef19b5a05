// The kernels of cholesky.cc for small matrices.
#pragma once

#include "lanes_blas.h"

namespace thunks {
namespace {

// A = Uᵀ U in place, a few rows at a time, each from the rows above it. A vector may start left of
// the diagonal, where it leaves numbers that nothing reads.
template <class E> void factorize_upper(View<E> u) {
  for (int top = 0, n = u.rows; top < n; top += tile_rows) {
    int m = std::min(tile_rows, n - top), left = top / grain<E> * grain<E>;
    subtract_product(u.block(top, left, m, n - left), u.block(0, top, top, m).t(), u.from(0, left));
    auto w = u.wide();
    for (int i = top; i < top + m; ++i) {
      E pivot = root(u(i, i));
      for (int j = i / grain<E>; j < w.cols; ++j) w(i, j) /= pivot;
      for (int k = i + 1; k < top + m; ++k) {
        E factor = u(i, k);
        for (int j = k / grain<E>; j < w.cols; ++j) w(k, j) -= factor * w(i, j);
      }
      u(i, i) = pivot;
    }
  }
}

template <class E> void potrf(Group<E>& g) {
  auto u = g.copy(0);
  int n = u.rows;
  for (int i = 1; i < n; ++i)
    for (int j = 0; j < i; ++j) u(j, i) += (u(i, j) - u(j, i)) * Number<E>(0.5);  // a sum could overflow
  factorize_upper(u);
  for (int l = 0; l < lanes<E>; ++l)
    if (!(lane(u(n - 1, n - 1), l) > 0)) spoil(u, l);  // a bad pivot spoils every later one
  for (int i = 1; i < n; ++i)
    for (int j = 0; j < i; ++j) u(i, j) = u(j, i), u(j, i) = E{};
  g.write(0, u), g.write(1, u.diagonal());
}

// Fills with NaN the matrices of z for which `factor` has a zero on its diagonal.
template <class E> void spoil_singular(View<E> z, View<E> factor) {
  E is_singular{};
  for (int i = 0; i < factor.rows; ++i) is_singular = factor(i, i) == 0 ? all<E>(1) : is_singular;
  for (int l = 0; l < lanes<E>; ++l)
    if (lane(is_singular, l)) spoil(z, l);
}

// A⁻¹ = L⁻ᵀ L⁻¹.
template <class E> void potri(Group<E>& g) {
  auto l = g.operand(0), x = g.space(l.rows, l.rows), z = g.space(l.rows, l.rows);
  invert_lower(x, l);
  mirrored_product(z, x, x);
  spoil_singular(z, l);
  g.write(0, z);
}

template <class E> void potrs(Group<E>& g) {
  bool rows = g.flags[0];
  auto l = g.operand(0), x = g.copy(1, rows);
  substitute(l, true, x), substitute(l.t(), false, x);
  g.write(0, rows ? x.t() : x);
}

// G = L⁻ᵀ S L⁻¹, where S mirrors the lower triangle of Lᵀ Gᴸ / 2. The second solve finds only the
// lower triangle of G, which needs only that of (L⁻ᵀ S)ᵀ.
template <class E> void potrf_pullback(Group<E>& g) {
  auto l = g.copy(0), half = g.copy(1), s = g.space(l.rows, l.rows);
  int n = l.rows;
  keep_lower(l), keep_lower(half);
  auto w = half.wide();
  for (int i = 0; i < n; ++i)
    for (int j = 0; j <= i / grain<E>; ++j) w(i, j) *= Number<E>(0.5);
  mirrored_product(s, l, half);
  substitute(l.t(), false, s);
  mirror_lower(s.t());
  for (int j = 0; j < n; j += strip<E>)
    substitute(l.from(j, j).t(), false, s.block(j, j, n - j, std::min(strip<E>, n - j)));
  mirror_lower(s);
  g.write(0, s);
}

}  // namespace
}  // namespace thunks
