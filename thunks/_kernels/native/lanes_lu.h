// The kernels of lu.cc for small matrices. Each lane has its own pivots.
#pragma once

#include "lanes_cholesky.h"

namespace thunks {
namespace {

// Eliminates column k within the columns before `end`. Returns the row of the pivot, which is the
// first of the largest entries, as LAPACK's is.
template <class E> INLINE E eliminate(View<E> a, int k, int end) {
  E largest = magnitude(a(k, k)), place = all<E>(k), row = place;
  for (int i = k + 1; i < a.rows; ++i) {
    E size = magnitude(a(i, k));
    row += 1;
    place = size > largest ? row : place, largest = size > largest ? size : largest;
  }
  for (int l = 0; l < lanes<E>; ++l) swap_rows(a, k, int(lane(place, l)), l);
  E pivot = largest == 0 ? all<E>(1) : a(k, k);
  auto w = a.block(0, 0, a.rows, end).wide();
  int home = k / grain<E>;  // the vector that holds column k
  Wide<E> offsets{};        // of its entries from that column
  if constexpr (lanes<E> == 1)
    for (int j = 0; j < grain<E>; ++j) offsets[j] = j - k % grain<E>;
  for (int i = k + 1; i < a.rows; ++i) {
    E factor = a(i, k) / pivot;
    if constexpr (lanes<E> == 1)
      w(i, home) = offsets > 0 ? w(i, home) - factor * w(k, home) : offsets < 0 ? w(i, home) : factor - Wide<E>{};
    else a(i, k) = factor;
    for (int j = home + 1; j < w.cols; ++j) w(i, j) -= factor * w(k, j);
  }
  return place;
}

// Crout's order: a panel of columns of L, and then the same rows of U, from those before them.
template <class E> void getrf(Group<E>& g) {
  constexpr int panel = std::max(grain<E>, tile_rows);
  auto a = g.copy(0), places = g.space(1, a.rows);
  int n = a.rows;
  for (int j = 0; j < n; j += panel) {
    int m = std::min(panel, n - j), end = j + m;
    subtract_product(a.block(j, j, n - j, m), a.block(j, 0, n - j, j), a.from(0, j));
    for (int k = j; k < end; ++k) places(0, k) = eliminate(a, k, end);
    if (end == n) break;
    subtract_product(a.block(j, end, m, n - end), a.block(j, 0, m, j), a.from(0, end));
    substitute(a.block(j, j, m, m), true, a.block(j, end, m, n - end), true);
  }
  g.write(0, a.t()), g.write(1, a.diagonal());
  for (int l = 0; l < lanes<E>; ++l) {
    int *pivots = g.integer_result(2, l), *permutation = g.integer_result(3, l);
    for (int i = 0; i < n; ++i) pivots[i] = int(lane(places(0, i), l)), permutation[i] = i;
    for (int i = 0; i < n; ++i) std::swap(permutation[i], permutation[pivots[i]]);
  }
}

// Exchanges the rows of x by the pivots in operand 1. Anything may have changed those.
template <class E> void exchange(Group<E>& g, View<E> x, bool backward) {
  for (int l = 0, n = x.rows; l < lanes<E>; ++l) {
    const int* pivots = g.integer_operand(1, l);
    for (int step = 0; step < n; ++step) {
      int i = backward ? n - 1 - step : step;
      if (0 <= pivots[i] && pivots[i] < n) swap_rows(x, i, pivots[i], l);
      else spoil(x, l);
    }
  }
}

// P A = L U, and Aᵀ = Uᵀ Lᵀ P. The factors are stored by columns.
template <class E> void getrs(Group<E>& g) {
  bool rows = g.flags[0], transpose = g.flags[1];
  auto columns = g.operand(0), lu = transpose ? columns : columns.t(), x = g.copy(2, rows);
  if (!transpose) exchange(g, x, false);
  substitute(lu, true, x, !transpose), substitute(lu, false, x, transpose);
  if (transpose) exchange(g, x, true);
  g.write(0, rows ? x.t() : x);
}

// A⁻¹ = U⁻¹ L⁻¹ P, and A⁻ᵀ = Pᵀ L⁻ᵀ U⁻ᵀ.
template <class E> void getri(Group<E>& g) {
  bool transpose = g.flags[0];
  auto columns = g.operand(0), lu = transpose ? columns : columns.t(), z = g.space(lu.rows, lu.rows);
  invert_lower(z, lu, !transpose), substitute(lu, false, z, transpose);
  exchange(g, transpose ? z : z.t(), true);
  spoil_singular(z, lu);
  g.write(0, z);
}

// -Zᵀ G Zᵀ.
template <class E> void getri_pullback(Group<E>& g) {
  auto turned = g.copy(0, true), result = g.copy(1), half = g.space(turned.rows, turned.rows);
  multiply(half, turned, result);
  fill(result, 0);
  subtract_product(result, half, turned);
  g.write(0, result);
}

}  // namespace
}  // namespace thunks
