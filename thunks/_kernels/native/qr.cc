// The QR factors, stored by columns, and Q itself or products with it.
#include "qr.h"

namespace thunks {
namespace {

int panel_width(int n) { return std::min(n, std::clamp(n / 128 * 16, 32, 128)); }

// While the matrix is in the cache, one reflector at a time beats LAPACK's many calls.
template <class T> bool is_small(int m, int n) { return m <= 256 && work<T>(m, n, 1) <= 1 << 13; }

// A small matrix is padded to whole, aligned strips of columns, whose sums then stay in registers.
template <class T> constexpr int strip = Room::alignment / sizeof(T);

template <class T> Matrix<T> zeros_in_strips(Room& room, int rows, int cols) {
  auto a = room.matrix<T>(rows, (cols + strip<T> - 1) / strip<T> * strip<T>);
  std::fill_n(a.data, a.size(), T(0));
  return a;
}

template <class T> struct Strip { typedef T type __attribute__((vector_size(Room::alignment), may_alias)); };
template <class T> struct Strip<std::complex<T>> { using type = std::complex<T>; };

// Applies I - τ v vᴴ to `count` columns of strips. The first entry of v stands for 1.
template <int count, class T, class S>
inline __attribute__((always_inline)) void reflect_strips(S* a, int stride, int rows, const T* v, T tau) {
  S w[count];
  for (int c = 0; c < count; ++c) w[c] = a[c];
  for (int i = 1; i < rows; ++i)
    for (int c = 0; c < count; ++c) w[c] += conjugate(v[i]) * a[i * stride + c];
  for (int c = 0; c < count; ++c) a[c] -= w[c] *= tau;
  for (int i = 1; i < rows; ++i) {
    T entry = v[i];
    for (int c = 0; c < count; ++c) a[i * stride + c] -= entry * w[c];
  }
}

// Applies reflector j, from the column `v`, to the strips from the one that holds column `first`.
template <class T> FOR_EACH_VECTOR_WIDTH void reflect(Matrix<T> a, int j, int first, const T* v, T tau) {
  using S = typename Strip<T>::type;
  constexpr int size = is_complex<T> ? 1 : strip<T>;
  S* row = reinterpret_cast<S*>(&a(j, 0));
  int left = first / size, end = a.cols / size, rows = a.rows - j;
  while (rows > 1 && v[j + rows - 1] == T(0)) --rows;  // as below a stacked triangle
  for (; left + 4 <= end; left += 4) reflect_strips<4>(row + left, end, rows, v + j, tau);
  if (end - left == 3) reflect_strips<3>(row + left, end, rows, v + j, tau);
  if (end - left == 2) reflect_strips<2>(row + left, end, rows, v + j, tau);
  if (end - left == 1) reflect_strips<1>(row + left, end, rows, v + j, tau);
}

// LAPACK's larfg, which is called only where the squares might overflow or underflow.
template <class T> T reflector(int n, T* x) {
  using Limits = std::numeric_limits<Real<T>>;
  Real<T> below = 0;
#pragma omp simd reduction(+ : below)
  for (int i = 1; i < n; ++i) below += std::norm(x[i]);
  if (below == 0 && std::imag(x[0]) == 0 && are_zero(x + 1, n - 1)) return 0;
  Real<T> whole = below + std::norm(x[0]);
  T tau;
  if (!(below > Limits::min() / Limits::epsilon() && whole < Limits::max()))
    return fortran<T>("larfg", n, x, x + 1, 1, &tau), tau;
  Real<T> beta = -std::copysign(std::sqrt(whole), std::real(x[0]));
  T scale = T(1) / (x[0] - beta);
  for (int i = 1; i < n; ++i) x[i] *= scale;
  tau = (beta - x[0]) / beta, x[0] = beta;
  return tau;
}

template <class T> void factorize_small(Room& room, Matrix<T> a, Matrix<T> qr, T* tau) {
  int m = a.rows, n = a.cols;
  auto rest = zeros_in_strips<T>(room, m, n);
  for (int i = 0; i < m; ++i) std::copy_n(&a(i, 0), n, &rest(i, 0));
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) qr(j, i) = rest(i, j);
    if (j >= m) continue;
    tau[j] = reflector(m - j, &qr(j, j));
    if (j + 1 < n && tau[j] != T(0)) reflect(rest, j, j + 1, &qr(j, 0), conjugate(tau[j]));
  }
}

// geqrt3 factorizes a panel with products, where geqrf goes column by column. One thread updates and
// factorizes the next panel while the others update the rest, so that they do not wait for it.
template <class T> void factorize_in_panels(Room& room, Matrix<T> a, Matrix<T> qr, T* tau) {
  int m = a.rows, n = a.cols, k = std::min(m, n), block = std::min(k, std::clamp(k / 256 * 16, 32, 128));
  for_spans(m, 32.0 * a.size(), [=](Span rows) {
    for (int top = rows.first; top < rows.end(); top += 16)  // few enough to stay in the cache
      for (int j = 0; j < n; ++j)
        for (int i = top; i < std::min(top + 16, rows.end()); ++i) qr(j, i) = a(i, j);
  });
  // With few columns, products with vectors are as quick, and their long sums are more accurate.
  if (int info; n <= 8) return fortran<T>("geqr2", m, n, qr.data, m, tau, room.take<T>(n), &info);
  auto t = room.matrix<T>(k, block), w = room.matrix<T>(n, block);
  auto panel = [=](int start) {
    int size = std::min(block, k - start), info;
    fortran<T>("geqrt3", m - start, size, &qr(start, start), m, &t(start, 0), block, &info);
    for (int j = 0; j < size; ++j) tau[start + j] = t(start + j, j);
  };
  panel(0);
  for (int start = 0; start < k; start += block) {
    int next = std::min(start + block, k), rest = std::min(next + block, n), width = 3 * block;
    if (next == n) break;
    parallel_for(1 + (n - rest + width - 1) / width, work<T>(m - start, n - next, 2 * block), [=](Index i) {
      int first = i ? rest + int(i - 1) * width : next, size = i ? std::min(width, n - first) : rest - next;
      fortran<T>("larfb", 'L', is_complex<T> ? 'C' : 'T', 'F', 'C', m - start, size, next - start,
                 &qr(start, start), m, &t(start, 0), block, &qr(first, start), m, &w(first, 0), size);
      if (i == 0 && next < k) panel(next);
    });
  }
}

template <class T> void geqrf(Call& call) {
  Room room(call);
  householder(room, call.operand<T>(0), call.result<T>(0), call.result<T>(1).data);
}
THUNKS_KERNEL(geqrf);

template <class T> void expand_small(Room& room, Matrix<T> qr, Matrix<T> tau, Matrix<T> q) {
  auto x = zeros_in_strips<T>(room, q.rows, q.cols);
  for (int j = 0; j < q.cols; ++j) x(j, j) = 1;
  for (int j = tau.cols - 1; j >= 0; --j)
    if (tau[j] != T(0)) reflect(x, j, j, &qr(j, 0), tau[j]);
  for (int i = 0; i < q.rows; ++i) std::copy_n(&x(i, 0), q.cols, &q(i, 0));
}

// Fortran sees X = Qᵀ. With V the conjugated reflectors of a panel, from the last panel on,
//   X ← X - X V D (I + strict_lower(Vᴴ V) D)⁻¹ Vᴴ,  where D = diag(τ).
// The panel's own rows of X are still those of the identity.
template <class T> void expand_in_panels(Room& room, Matrix<T> qr, Matrix<T> tau, Matrix<T> q) {
  int m = q.rows, n = q.cols, k = tau.cols, block = panel_width(k);
  T *v = room.take<T>(Index(m) * block), *w = room.take<T>(Index(n) * block);
  T* t = room.take<T>(block * block);
  for_spans(m, 32.0 * q.size(), [=](Span s) { std::fill_n(&q(s.first, 0), Index(s.size) * n, T(0)); });
  for (int j = 0; j < n; ++j) q(j, j) = 1;
  for (int start = (k - 1) / block * block; start >= 0; start -= block) {
    int size = std::min(block, k - start), stop = start + size, rows = m - start, cols = n - start;
    for (int j = 0; j < size; ++j) {
      T* column = at(v, rows, 0, j);
      std::transform(&qr(start + j, start), &qr(start + j, start) + rows, column, conjugate<T>);
      std::fill_n(column, j, T(0)), column[j] = 1;
      std::copy_n(column, size, at(w, n, 0, j));
    }
    Blas<T>::syrk(true, 'L', 'C', size, rows, 1, v, rows, 0, t, block);
    if (stop < n)
      Blas<T>::gemm('N', 'N', n - stop, size, m - stop, 1, &q(stop, stop), n, v + size, rows, 0,
                    w + size, n);
    for (int j = 0; j < size; ++j) {
      for (int i = j + 1; i < size; ++i) *at(t, block, i, j) *= tau[start + j];
      for (int i = 0; i < cols; ++i) *at(w, n, i, j) *= tau[start + j];
    }
    Blas<T>::trsm('R', 'L', 'N', 'U', cols, size, 1, t, block, w, n);
    Blas<T>::gemm('N', 'C', cols, rows, size, -1, w, n, v, rows, 1, &q(start, start), n);
  }
}

// These two are as in portable/qr.py.
template <class T> Real<T>* mixing(Room& room, Matrix<T> qr) {
  int m = qr.cols, k = std::min(m, qr.rows);
  Real<T>*weights = room.take<Real<T>>(2 * k), *sums = weights + k;
  std::fill_n(weights, 2 * k, 0);
  for (int j = 0; j < k; ++j) {
    Real<T> size = 0;
    for (int i = 0; i <= j; ++i) size = std::max(size, magnitude(qr(j, i)));
    for (int i = 0; i <= j && size > 0; ++i) weights[i] = std::max(weights[i], magnitude(qr(j, i)) / size);
  }
  for (int l = 0; l < k; ++l) {
    Real<T> below = 0;
    for (int i = m - 1; i > l; --i) {
      below += std::norm(qr(l, i) * weights[l]);
      if (i < k) sums[i] += below;
    }
  }
  for (int j = 0; j < k; ++j) sums[j] = std::sqrt(std::min<Real<T>>(sums[j], 1));
  return sums;
}

template <class T> int independent_columns(Room& room, Matrix<T> qr) {
  int m = qr.cols, n = qr.rows, count = pivots_that_matter<T>(m, n);
  T *y = room.take<T>(2 * count), *z = y + count;
  Real<T>* mixed = nullptr;
  Real<T> unit = std::min(8 * std::sqrt(std::sqrt(m)), 64.0) * std::numeric_limits<Real<T>>::epsilon();
  auto fraction = [](Real<T> x) { return x - int(x); };
  for (int j = 0; j < count; ++j) {
    Real<T> size = magnitude(qr(j, j)), pivot = std::real(qr(j, j));
    if (size == 0) return j;
    T of_y = 0, of_z = 0;
    for (int i = 0; i < j; ++i)
      size = std::max(size, magnitude(qr(j, i))), of_y += y[i] * qr(j, i), of_z += z[i] * qr(j, i);
    y[j] = (size * (1 - 2 * fraction(j * Real<T>(0.618034))) - of_y) / pivot;
    z[j] = (size * (1 - 2 * fraction(j * Real<T>(0.414214))) - of_z) / pivot;
    Real<T> error = unit * std::max({size / std::abs(pivot), magnitude(y[j]), magnitude(z[j])});
    if (!(error >= 1)) continue;
    if (!mixed) mixed = mixing(room, qr);
    if (error * mixed[j] >= 1) return j;
  }
  return std::min(m, n);
}

template <class T> void expand(Room& room, Matrix<T> qr, Matrix<T> tau, Matrix<T> q) {
  (is_small<T>(q.rows, q.cols) ? expand_small<T> : expand_in_panels<T>)(room, qr, tau, q);
}

template <class T> void orgqr(Call& call) {
  Room room(call);
  expand(room, call.operand<T>(0), call.operand<T>(1), call.result<T>(0));
}
THUNKS_KERNEL(orgqr);

template <class T> void qr_with_rank(Call& call) {
  Room room(call);
  auto a = call.operand<T>(0), r = call.result<T>(1);
  auto qr = room.matrix<T>(a.cols, a.rows), tau = room.matrix<T>(1, r.rows);
  householder(room, a, qr, tau.data);
  expand(room, qr, tau, call.result<T>(0));
  for_spans(r.rows, 32.0 * r.size(), [=](Span rows) {
    for (int top = rows.first; top < rows.end(); top += 8)
      for (int left = top, bottom = std::min(top + 8, rows.end()); left < r.cols; left += 64)
        for (int i = top; i < bottom; ++i)
          for (int j = left; j < std::min(left + 64, r.cols); ++j) r(i, j) = qr(j, i);
  });
  keep_triangle(r, false);
  int rank = independent_columns(room, qr);
  auto ranks = call.result<int>(2);
  for (int i = 0; i < a.rows; ++i)
    ranks[i] = rank < a.rows && are_zero(&a(i, 0), a.cols) ? ~rank : rank;
}
THUNKS_KERNEL(qr_with_rank);

// Q X or Qᴴ X, for X stored by columns. LAPACK's ormqr may write to the reflectors for a moment,
// while another thread reads them. A panel's triangle costs more than it saves for few columns.
template <class T> void ormqr(Call& call) {
  auto qr = call.operand<T>(0), tau = call.operand<T>(1), x = call.result<T>(0, 2);
  bool adjoint = call.flag("adjoint");
  int m = qr.cols, n = qr.rows, k = x.rows;
  int block = std::min(panel_width(n), k), count = (n + block - 1) / block;
  T *t = call.scratch<T>(block * block), *work = call.scratch<T>(Index(k) * block);
  for (int step = 0; step < count; ++step) {
    int start = (adjoint ? step : count - 1 - step) * block, size = std::min(block, n - start);
    T* v = &qr(start, start);
    fortran<T>("larft", 'F', 'C', m - start, size, v, m, &tau[start], t, block);
    fortran<T>("larfb", 'L', !adjoint ? 'N' : is_complex<T> ? 'C' : 'T', 'F', 'C', m - start, k,
               size, v, m, t, block, &x(0, start), m, work, k);
  }
}
THUNKS_KERNEL(ormqr);

}  // namespace

template <class T> void householder(Room& room, Matrix<T> a, Matrix<T> qr, T* tau) {
  (is_small<T>(a.rows, a.cols) ? factorize_small<T> : factorize_in_panels<T>)(room, a, qr, tau);
}

#define HOUSEHOLDER(T) template void householder(Room&, Matrix<T>, Matrix<T>, T*)
HOUSEHOLDER(float);
HOUSEHOLDER(double);
HOUSEHOLDER(std::complex<float>);
HOUSEHOLDER(std::complex<double>);

}  // namespace thunks
