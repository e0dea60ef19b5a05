// Products and substitution, in tiles that stay in registers. They do nearly all of the arithmetic.
//
// The left operand is read entry by entry, so it may be any view. The others are read as vectors.
#pragma once

#include "lanes.h"

namespace thunks {
namespace {

constexpr int tile_rows = 4, tile_vectors = 3;  // with its operands, a tile fills 16 registers

// Columns in a tile.
template <class E> constexpr int strip = tile_vectors * grain<E>;

enum class Step { multiply, subtract, solve, solve_unit };

// Rows i to i + m of c. A solve subtracts the rows above, and then substitutes within the tile. It
// divides, since a reciprocal may be out of range where the quotient is not.
template <int m, int n, class E, class V> INLINE void tile(Step step, View<V> c, View<E> a, View<V> b, int i) {
  V x[m][n];
#pragma GCC unroll 12
  for (int e = 0; e < m * n; ++e) x[e / n][e % n] = step == Step::multiply ? V{} : c(i + e / n, e % n);
  for (int k = 0, depth = step >= Step::solve ? i : a.cols; k < depth; ++k)
#pragma GCC unroll 12
    for (int e = 0; e < m * n; ++e) x[e / n][e % n] -= a(i + e / n, k) * b(k, e % n);
  if (step == Step::multiply) {
#pragma GCC unroll 12
    for (int e = 0; e < m * n; ++e) x[e / n][e % n] = V{} - x[e / n][e % n];
  } else if (step >= Step::solve) {
#pragma GCC unroll 4
    for (int k = 0; k < m; ++k) {
      if (step == Step::solve)
#pragma GCC unroll 3
        for (int j = 0; j < n; ++j) x[k][j] /= a(i + k, i + k);
#pragma GCC unroll 12
      for (int e = 0; e < m * n; ++e)
        if (e / n > k) x[e / n][e % n] -= a(i + e / n, i + k) * x[k][e % n];
    }
  }
#pragma GCC unroll 12
  for (int e = 0; e < m * n; ++e) c(i + e / n, e % n) = x[e / n][e % n];
}

template <int n, class E, class V> INLINE void column_of_tiles(Step step, View<V> c, View<E> a, View<V> b) {
  int i = 0;
  for (; i + tile_rows <= c.rows; i += tile_rows) tile<tile_rows, n>(step, c, a, b, i);
  if (c.rows - i >= 2) tile<2, n>(step, c, a, b, i), i += 2;
  if (c.rows - i) tile<1, n>(step, c, a, b, i);
}

template <class E, class V>
__attribute__((noinline)) void tiles(Step step, const View<V>& c, const View<E>& a, const View<V>& b) {
  int j = 0;
  for (; c.cols - j >= 3 && c.cols - j != 4; j += 3) column_of_tiles<3>(step, c.from(0, j), a, b.from(0, j));
  for (; c.cols - j >= 2; j += 2) column_of_tiles<2>(step, c.from(0, j), a, b.from(0, j));
  if (c.cols - j) column_of_tiles<1>(step, c.from(0, j), a, b.from(0, j));
}

// C = A B.
template <class E> INLINE void multiply(View<E> c, View<E> a, View<E> b) {
  tiles(Step::multiply, c.wide(), a, b.wide());
}

// C -= A B.
template <class E> INLINE void subtract_product(View<E> c, View<E> a, View<E> b) {
  if (a.cols) tiles(Step::subtract, c.wide(), a, b.wide());
}

// B = T⁻¹ B for one triangle T of `a`. An upper triangle is a lower one that is read backward.
template <class E> INLINE void substitute(View<E> a, bool lower, View<E> b, bool unit_diagonal = false) {
  auto x = (lower ? b : b.upside_down()).wide();
  tiles(unit_diagonal ? Step::solve_unit : Step::solve, x, lower ? a : a.reversed(), x);
}

// X = T⁻¹ for the lower triangle T of `a`.
template <class E> void invert_lower(View<E> x, View<E> a, bool unit_diagonal = false) {
  int n = a.rows;
  fill(x, 0);
  for (int i = 0; i < n; ++i) x(i, i) = all<E>(1);
  for (int j = 0; j < n; j += strip<E>)
    substitute(a.from(j, j), true, x.block(j, j, n - j, std::min(strip<E>, n - j)), unit_diagonal);
}

// C = the lower triangle of Aᵀ B, mirrored, where A and B are zero above their diagonals.
template <class E> void mirrored_product(View<E> c, View<E> a, View<E> b) {
  for (int i = 0, n = a.rows; i < n; i += tile_rows) {
    int m = std::min(tile_rows, n - i);
    multiply(c.block(i, 0, m, i + m), a.block(i, i, n - i, m).t(), b.from(i, 0));
  }
  mirror_lower(c);
}

}  // namespace
}  // namespace thunks
