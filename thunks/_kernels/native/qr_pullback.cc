// The pullback of the QR factors in one call. portable/qr_pullback.py has the derivation.
#include <functional>

#include "qr.h"
#include "small.h"

namespace thunks {
namespace {

constexpr int panel = 128;  // the triangles' zeros are skipped in blocks of this size

// C = A B + beta C, where C is m x n and all three are stored by rows. 'C' takes an adjoint.
template <char op_a, char op_b, class T>
void multiply(int m, int n, int k, const T* a, int lda, const T* b, int ldb, T beta, T* c, int ldc) {
  static const SmallKernel* const small = small_kernel("gemm");
  bool are_whole = lda == (op_a == 'N' ? k : m) && ldb == (op_b == 'N' ? n : k) && ldc == n;
  if (is_complex<T> || !small || !are_whole || beta != T(0) || std::max({m, n, k}) > largest_side)
    return Blas<T>::gemm(op_b, op_a, n, m, k, 1, b, ldb, a, lda, beta, c, ldc);
  auto buffer = [](const T* x, int rows, int cols) -> Arguments::Buffer {
    return {reinterpret_cast<char*>(const_cast<T*>(x)), rows, cols, 0, nullptr};
  };
  Arguments arguments{};
  arguments.operands[0] = buffer(a, op_a == 'N' ? m : k, lda);
  arguments.operands[1] = buffer(b, op_b == 'N' ? k : n, ldb);
  arguments.results[0] = buffer(c, m, n);
  arguments.operand_count = 2, arguments.itemsize = sizeof(T), arguments.size = 1;
  arguments.flags = {op_a != 'N', op_b != 'N'};
  (std::is_same_v<T, float> ? small->of_floats : small->of_doubles)(arguments, 0, 1);
}

// X ← X R⁻ᴴ, for an X that is zero from column `count` on, and perhaps above its diagonal.
template <class T> void divide(Matrix<T> x, Matrix<T> r, int count, bool is_lower) {
  if (work<T>(x.rows, count, count) <= (is_lower ? 1 << 14 : 1 << 11)) {
    for (int j = count - 1; j >= 0; --j)
      for (int i = is_lower ? j : 0; i < x.rows; ++i) {
        T sum = x(i, j);
        for (int l = j + 1; l < (is_lower ? std::min(i + 1, count) : count); ++l)
          sum -= x(i, l) * conjugate(r(j, l));
        x(i, j) = sum / std::real(r(j, j));
      }
    return;
  }
  for (int top = 0, height = is_lower ? 2 * panel : x.rows; top < x.rows; top += height) {
    int rows = std::min(height, x.rows - top), order = is_lower ? std::min(count, top + rows) : count;
    Blas<T>::trsm('L', 'L', 'C', 'N', order, rows, 1, r.data, r.cols, &x(top, 0), x.cols);
  }
}

// N ← the lower triangle of Nᴴ - N, with half its diagonal.
template <class T> void fold_skew_part(Matrix<T> n) {
  below_diagonal(n.rows, [=](int i, int j) { n(i, j) = conjugate(n(j, i)) - n(i, j), n(j, i) = 0; });
  for (int i = 0; i < n.rows; ++i) n(i, i) = std::real(n(i, i)) - n(i, i);
}

template <class T> Real<T>* column_sizes(Room& room, Matrix<T> a) {
  Real<T>* __restrict sizes = room.take<Real<T>>(a.cols);
  std::fill_n(sizes, a.cols, 0);
  for (int i = 0; i < a.rows; ++i) {
#pragma omp simd
    for (int j = 0; j < a.cols; ++j) {
      Real<T> size = magnitude(a(i, j)), known = sizes[j];
      sizes[j] = size > known ? size : known;
    }
  }
  return sizes;
}

// The first of the trailing columns of E that are explained by errors of `unit * noise` in G.
template <class T>
int first_quiet(Matrix<T> e, Matrix<T> r, const Real<T>* noise, Real<T> unit, Real<T>* bound, int end) {
  for (int j = e.rows - 1; j >= 0; --j) {
    Real<T> sum = r.cols * std::numeric_limits<Real<T>>::min();  // for the products that underflow
#pragma omp simd reduction(+ : sum)
    for (int l = j; l < r.cols; ++l) sum += magnitude(r(j, l)) * (unit * noise[l]);
    bound[j] = sum;
    for (int i = j; i < e.rows && j < end; ++i)
      if (!(magnitude(e(i, j)) <= bound[i] + bound[j])) return j + 1;
  }
  return 0;
}

// Whether the block of G from `rank` on is in the range of that of R, to within `noise`.
template <class T>
bool is_in_range(Room& room, Matrix<T> r, Matrix<T> g, int rank, Real<T>* sizes, const Real<T>* noise) {
  int rows = r.rows - rank, cols = r.cols - rank, height = cols + rows;
  Real<T> top = *std::max_element(sizes, sizes + r.cols), limit = 0;
  for (int j = 0; j < r.cols; ++j) {
    sizes[j] = sizes[j] > 0 ? sizes[j] : top > 0 ? top : 1;
    limit = std::max(limit, noise[j] * (top > 0 ? sizes[j] / top : 1));
  }
  Real<T> eps = std::numeric_limits<Real<T>>::epsilon();
  Real<T> delta = std::clamp(magnitude(r(rank, rank)) / sizes[rank], eps, std::sqrt(eps));
  auto stacked = room.matrix<T>(height, rows), t = room.matrix<T>(rows, height), y = room.matrix<T>(rows, cols);
  std::fill_n(stacked.data, stacked.size(), T(0));
  for (int i = 0; i < rows; ++i) {
    stacked(cols + i, i) = delta;
    for (int j = 0; j < cols; ++j) {
      stacked(j, i) = conjugate(r(rank + i, rank + j)) / sizes[rank + j];
      y(i, j) = conjugate(g(rank + i, rank + j)) * (delta * (top > 0 ? sizes[rank + j] / top : 1));
    }
  }
  householder(room, stacked, t, room.take<T>(rows));
  Blas<T>::trsm('R', 'U', 'N', 'N', cols, rows, 1, t.data, height, y.data, cols);
  return std::all_of(y.data, y.data + y.size(), [=](T x) { return magnitude(x) <= limit; });
}

// Clears the trailing columns of E that are rounding noise. Returns how many columns are left, or -1
// if the loss has no derivative.
template <class T> int settle(Room& room, Matrix<T> e, Matrix<T> r, Matrix<T> g, int rank) {
  Real<T> eps = std::numeric_limits<Real<T>>::epsilon();
  Real<T>*sizes = column_sizes(room, g), *bound = room.take<Real<T>>(e.rows);
  int quiet = first_quiet(e, r, sizes, 16 * eps, bound, rank);
  if (rank < e.rows) {
    Real<T>*of_r = column_sizes(room, r), *noise = sizes;
    for (int j = 0; j < r.cols; ++j) noise[j] = std::cbrt(eps) * sizes[j] + 1024 * eps * of_r[j];
    if (first_quiet(e, r, noise, Real<T>(1), bound, e.rows) > rank) return -1;
    if (!is_in_range(room, r, g, rank, of_r, noise)) return -1;
  }
  for (int i = quiet; i < e.rows; ++i) std::fill(&e(i, quiet), &e(i, i) + 1, T(0));
  return quiet;
}

// The operands are the results of `qr_with_rank`, R's gradient G and perhaps Q's.
template <class T, bool has_q> void pullback(Call& call) {
  Room room(call);
  auto q = call.operand<T>(0), r = call.operand<T>(1), g = call.operand<T>(3), da = call.result<T>(0);
  auto ranks = call.operand<int>(2);
  int m = q.rows, k = r.rows, n = r.cols, rank = std::min(std::max(ranks[0], ~ranks[0]), k);
  int count = std::min(rank, pivots_that_matter<T>(m, n));
  auto e = room.matrix<T>(k, k), w = room.matrix<T>(k, n);

  if (has_q && are_zero(g.data, g.size())) {
    std::fill_n(e.data, e.size(), T(0));
  } else {
    for (int j = 0; j < k; j += panel)
      multiply<'N', 'C'>(k, std::min(panel, k - j), n - j, &g(0, j), n, &r(j, j), n, T(0), &e(0, j), k);
    fold_skew_part(e);
    int left = settle(room, e, r, g, rank);
    if (left < 0) return call.fail();
    if (!has_q) count = std::min(count, left);
  }

  bool is_tall = has_q && m > n;
  if constexpr (has_q) {
    auto dq = call.operand<T>(4);
    for (int i = 0; i < m; ++i)
      if (!are_zero(&dq(i, rank), k - rank)) return call.fail();
    Matrix<T> c{w.data, k, k};
    if (is_tall) {
      for (int j = 0; j < k; j += panel) {  // the upper triangle is enough
        int size = std::min(panel, k - j);
        multiply<'C', 'N'>(j + size, size, m, q.data, k, &dq(0, j), k, T(0), &c(0, j), k);
      }
      below_diagonal(k, [=](int i, int j) { e(i, j) -= conjugate(c(j, i)), e(j, i) = -c(j, i); });
      for (int i = 0; i < k; ++i) e(i, i) -= std::real(c(i, i));
      for_spans(m, 32.0 * dq.size(), [=](Span s) { std::copy_n(&dq(s.first, 0), Index(s.size) * k, &da(s.first, 0)); });
      divide(da, r, count, false);
    } else {
      multiply<'C', 'N'>(k, k, m, q.data, k, dq.data, k, T(0), c.data, k);
      below_diagonal(k, [=](int i, int j) { e(i, j) += c(i, j) - conjugate(c(j, i)); });
      for (int i = 0; i < k; ++i) e(i, i) += c(i, i) - std::real(c(i, i));
    }
  }

  divide(e, r, count, !is_tall);
  for (int i = 0; i < k; ++i) {
    std::transform(&g(i, 0), &g(i, k), &e(i, 0), &w(i, 0), std::plus<>());
    std::copy(&g(i, k), &g(i, n), &w(i, k));
  }
  multiply<'N', 'N'>(m, n, k, q.data, k, w.data, n, T(is_tall), da.data, n);
  for (int i = 0; i < m && !has_q; ++i)
    if (ranks[i] < 0) std::fill_n(&da(i, 0), n, T(0));
}

template <class T> void r_pullback(Call& call) { pullback<T, false>(call); }
THUNKS_KERNEL(r_pullback);

template <class T> void qr_pullback(Call& call) { pullback<T, true>(call); }
THUNKS_KERNEL(qr_pullback);

}  // namespace
}  // namespace thunks
