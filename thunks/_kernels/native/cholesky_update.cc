// A change of low rank in a Cholesky factor. portable/cholesky_update.py has the formulas.
//
// A row meets the reflectors one after the other. So a strip of rows goes through them together,
// with each row in a vector lane, and the matrix is read and written once.
#include "kernel.h"

namespace thunks {
namespace {

template <class T> constexpr int height = 128 / sizeof(T);

#define EACH_LANE(i) _Pragma("omp simd") for (int i = 0; i < height<T>; ++i)

// The transpose of the rows from `top`, as far as `width`, with zeros above a triangle's diagonal.
template <class T> void load(Matrix<T> strip, Matrix<T> a, int top, int width, bool is_triangle) {
  int rows = std::min(height<T>, a.rows - top), dense = rows < height<T> ? 0 : is_triangle ? top : width;
  std::fill(&strip(dense, 0), &strip(width, 0), T(0));
  for (int left = 0; left < width; left += 64)
    for (int i = 0; i < rows; ++i)
      for (int j = left, end = std::min(left + 64, is_triangle ? top + i + 1 : width); j < end; ++j)
        strip(j, i) = a(top + i, j);
}

template <class T> void store(Matrix<T> a, Matrix<T> strip, int top, int width, bool is_triangle) {
  int rows = std::min(height<T>, a.rows - top);
  for (int left = 0; left < width; left += 64)
    for (int i = 0; i < rows; ++i)
      for (int j = left; j < std::min(left + 64, width); ++j) a(top + i, j) = strip(j, i);
  for (int i = top; i < top + rows && is_triangle; ++i) std::fill(&a(i, i + 1), &a(i, a.cols), T(0));
}

template <class T> Matrix<T> strip_of(Call& call, int width) {
  return {call.scratch<T>(Index(width) * height<T>), width, height<T>};
}

template <class T> T phase_of(T c, Real<T> size) {
  if constexpr (is_complex<T>) return size == 0 ? T(1) : c / size;
  else return c < 0 ? -1 : 1;
}

// The reflector for the pivot's row, which is lane i. Returns the new pivot.
template <class T> Real<T> choose(T pivot, Matrix<T> x, int i, Real<T> sign, T& c, T* s) {
  Real<T> size = std::abs(pivot), sum = 0;
  for (int t = 0; t < x.rows; ++t) size = std::max(size, std::abs(x(t, i)));
  if (size == 0) size = 1;
  for (int t = 0; t < x.rows; ++t) sum += std::norm(x(t, i) / size);
  Real<T> total = std::norm(pivot / size) + sign * sum, r = size * std::sqrt(total);
  if (sign < 0 && !(total > 0)) return std::numeric_limits<Real<T>>::quiet_NaN();
  c = r == 0 ? T(1) : pivot / r;
  for (int t = 0; t < x.rows; ++t) s[t] = r == 0 ? T(0) : x(t, i) / r;
  return r;
}

template <class T>
FOR_EACH_VECTOR_WIDTH void reflect(Matrix<T> l, Matrix<T> x, const T* c, Matrix<T> s, Real<T> sign,
                                   int first, int end) {
  for (int j = first; j < end; ++j) {
    Real<T> g = std::abs(c[j]);
    T turn = conjugate(phase_of(c[j], g)), *column = &l(j, 0), y[height<T>], sum[height<T>];
    EACH_LANE(i) y[i] = turn * column[i], sum[i] = g * y[i];
    for (int t = 0; t < x.rows; ++t) {
      T weight = sign * conjugate(s(j, t));
      EACH_LANE(i) sum[i] += weight * x(t, i);
    }
    EACH_LANE(i) column[i] = sum[i];
    if (x.rows == 1 && sign > 0) {
      T sine = s[j];
      EACH_LANE(i) x[i] = g * x[i] - sine * y[i];
      continue;
    }
    Real<T> scale = 1 / (1 + g);
    EACH_LANE(i) y[i] = (y[i] + sum[i]) * scale;
    for (int t = 0; t < x.rows; ++t) {
      T weight = s(j, t);
      EACH_LANE(i) x(t, i) -= weight * y[i];
    }
  }
}

template <class T> void update(Call& call) {
  auto old = call.operand<T>(0), change = call.operand<T>(1);
  auto l = call.result<T>(0), c = call.result<T>(1), s = call.result<T>(2);
  int n = l.rows, k = s.cols;
  Real<T> sign = call.flag("sign");
  auto strip = strip_of<T>(call, n), x = strip_of<T>(call, k);
  for (int top = 0; top < n; top += height<T>) {
    int end = std::min(top + height<T>, n);
    load(strip, old, top, end, true), load(x, change, top, k, false);
    reflect(strip, x, c.data, s, sign, 0, top);
    for (int j = top; j < end; ++j) {
      Real<T> r = choose(strip(j, j - top), x, j - top, sign, c[j], &s(j, 0));
      if (std::isnan(r)) return call.fail(), keep_triangle(l, true);
      reflect(strip, x, c.data, s, sign, j, j + 1);
      strip(j, j - top) = r;
      for (int t = 0; t < k; ++t) x(t, j - top) = 0;
    }
    store(l, strip, top, end, true);
  }
}
THUNKS_KERNEL(update);

// Undoes the reflectors of the columns before `end`, for the strip of rows from `top`. `sums` collects
// each reflector's gradients for ω and for the phase, until its pivot's row has been reached.
template <class T>
FOR_EACH_VECTOR_WIDTH void undo(Matrix<T> l, Matrix<T> gl, Matrix<T> x, Matrix<T> gx, const T* c, Matrix<T> s,
                                Matrix<T> sums, Real<T> sign, int top, int end) {
  for (int j = end - 1, k = x.rows; j >= 0; --j) {
    Real<T> g = std::abs(c[j]), scale = 1 / (1 + g);
    T phase = phase_of(c[j], g), *column = &l(j, 0), *gradient = &gl(j, 0), terms[height<T>];
    auto total = [&] {
      for (int width = height<T> / 2; width; width /= 2)
        for (int i = 0; i < width; ++i) terms[i] += terms[i + width];
      return terms[0];
    };
    for (int t = 0; t < k; ++t) {
      EACH_LANE(i) terms[i] = sign * conjugate(gradient[i]) * x(t, i) - conjugate(column[i]) * gx(t, i);
      sums(j, t) += total();
      if (j >= top) gx(t, j - top) = sums(j, t) / std::real(column[j - top]);
    }
    if constexpr (is_complex<T>) {
      EACH_LANE(i) terms[i] = conjugate(gradient[i]) * column[i];
      sums(j, k) += total();
      if (j >= top) gradient[j - top] += T(0, std::imag(sums(j, k)) / std::real(column[j - top]));
    }
    T of_x[height<T>] = {}, of_gx[height<T>] = {};
    for (int t = 0; t < k; ++t) {
      T weight = conjugate(s(j, t)) * scale;
      EACH_LANE(i) of_x[i] += weight * x(t, i), of_gx[i] += weight * gx(t, i);
    }
    EACH_LANE(i) {
      T rest = gradient[i] - of_gx[i];
      gradient[i] = phase * (g * rest - of_gx[i]);
      of_x[i] = column[i] - sign * of_x[i], of_gx[i] = sign * rest;
    }
    for (int t = 0; t < k; ++t) {
      T weight = s(j, t);
      EACH_LANE(i) x(t, i) += weight * of_x[i], gx(t, i) += weight * of_gx[i];
    }
  }
}

template <class T> void update_pullback(Call& call) {
  auto l = call.operand<T>(0), c = call.operand<T>(1), s = call.operand<T>(2), given = call.operand<T>(3);
  auto dl = call.result<T>(0), dx = call.result<T>(1);
  int n = l.rows, k = s.cols;
  auto strip = strip_of<T>(call, n), gl = strip_of<T>(call, n), x = strip_of<T>(call, k), gx = strip_of<T>(call, k);
  Matrix<T> sums{call.scratch<T>(Index(n) * (k + 1)), n, k + 1};
  std::fill_n(sums.data, sums.size(), T(0));
  for (int top = (n - 1) / height<T> * height<T>; top >= 0; top -= height<T>) {
    int end = std::min(top + height<T>, n);
    load(strip, l, top, end, true), load(gl, given, top, end, true);
    std::fill_n(x.data, x.size(), T(0)), std::fill_n(gx.data, gx.size(), T(0));
    undo(strip, gl, x, gx, c.data, s, sums, Real<T>(call.flag("sign")), top, end);
    store(dl, gl, top, end, true), store(dx, gx, top, k, false);
  }
}
THUNKS_KERNEL(update_pullback);

}  // namespace
}  // namespace thunks
