// Banded matrices. portable/banded.py has the storages and the formulas. LAPACK makes several calls
// to BLAS for each column of a narrow band, which take longer than the column's arithmetic.
#include "kernel.h"

namespace thunks {
namespace {

#define INLINED __attribute__((always_inline))

// Calls f(width), with a constant for the commonest widths, so that its short loops are unrolled.
template <class F> inline INLINED auto with_width(int width, F f) {
  return width == 2 ? f(2) : width == 3 ? f(3) : width == 4 ? f(4) : f(width);
}

template <class T> void band_of_product(Call& call) {
  auto y = call.operand<T>(0), x = call.operand<T>(1), a = call.result<T>(0);
  int n = a.rows, k = x.cols, upper = call.flag("upper");
  for_spans(n, 16.0 * a.size() * k, [=](Span columns) {
    auto fill = [=](int width, int k) INLINED {
      for (Index j = columns.first; j < columns.end(); ++j)
        for (Index c = 0, i = j - upper; c < width; ++c, ++i) {
          T sum = 0;
          if (0 <= i && i < n)
            for (int t = 0; t < k; ++t) sum += y[i * k + t] * x[j * k + t];
          a[j * width + c] = sum;
        }
    };
    if (k > 1) fill(a.cols, k);
    else with_width(a.cols, [=](int width) INLINED { fill(width, 1); });
  });
}
THUNKS_KERNEL(band_of_product);

// Row i of X loses `factor` times row j.
template <class T> void subtract_row(Matrix<T> x, int i, T factor, int j) {
  T *__restrict target = &x(i, 0), *source = &x(j, 0);
  for (int t = 0; t < x.cols; ++t) target[t] -= factor * source[t];
}

// X ← L⁻¹ X or L⁻ᵀ X, where column j of L is row j of `f` from `start` on.
template <class T> FOR_EACH_VECTOR_WIDTH void substitute(Matrix<T> f, int start, Matrix<T> x, bool transpose) {
  int n = f.rows, band = f.cols - start - 1;
  if (x.cols == 1 && band > 32)
    return fortran<T>("tbsv", 'L', transpose ? 'T' : 'N', 'N', n, band, &f(0, start), f.cols, x.data, 1);
  if (x.cols == 1)  // the nearest unknown comes last, and from a register: all else can overlap
    return with_width(band + 1, [=](int width) INLINED {
      Index down = transpose ? -1 : 1, along = transpose ? 1 : 1 - f.cols;
      T last = 0;
      for (Index step = 0, j = transpose ? n - 1 : 0; step < n; ++step, j += down) {
        T *pivot = &f(j, start), sum = x[j];
        for (Index d = width - 1; d > 0; --d)
          if (d <= step) sum -= pivot[d * along] * (d == 1 ? last : x[j - d * down]);
        x[j] = last = sum / *pivot;
      }
    });
  for (int step = 0; step < n; ++step) {
    int j = transpose ? n - 1 - step : step;
    for (int d = std::min(band, step); d > 0; --d)
      if (transpose) subtract_row(x, j, f(j, start + d), j + d);
      else subtract_row(x, j, f(j - d, start + d), j - d);
    T pivot = f(j, start);
    for (int t = 0; t < x.cols; ++t) x(j, t) /= pivot;
  }
}

template <class T> void tbtrs(Call& call) {
  substitute(call.operand<T>(0), 0, call.result<T>(0, 1), call.flag("transpose"));
}
THUNKS_KERNEL(tbtrs);

// Where one half of a Hermitian band keeps entry (j + d, j), or its conjugate.
template <class T> T& stored(Matrix<T> ab, bool lower, int j, int d) {
  return lower ? ab(d, j) : ab(ab.rows - 1 - d, j + d);
}

// Returns whether it succeeded. A column is scaled last, so that the next does not wait for a root.
template <class T> FOR_EACH_VECTOR_WIDTH bool factorize_narrow(Matrix<T> l) {
  return with_width(l.cols, [=](int width) INLINED {
    for (int j = 0, n = l.rows; j < n; ++j) {
      T* column = &l(j, 0);
      Real<T> square = std::real(column[0]), pivot = std::sqrt(square);
      if (!(square > 0)) return false;
      for (int e = 1; e < width && j + e < n; ++e) {
        T *__restrict later = column + e * width, factor = conjugate(column[e]) / square;
        for (int d = 0; d < width - e; ++d) later[d] -= column[e + d] * factor;
      }
      column[0] = pivot;
      for (int d = 1; d < width; ++d) column[d] /= pivot;
    }
    return true;
  });
}

template <class T> void pbtrf(Call& call) {
  auto ab = call.operand<T>(0), l = call.result<T>(0);
  bool lower = call.flag("lower");
  int n = l.rows, info = 0;
  for_spans(n, 32.0 * l.size(), [=](Span columns) {
    with_width(l.cols, [=](int width) INLINED {
      for (int j = columns.first; j < columns.end(); ++j)
        for (int d = 0; d < width; ++d) {
          T entry = j + d < n ? stored(ab, lower, j, d) : T(0);
          l(j, d) = lower ? entry : conjugate(entry);
        }
    });
  });
  if (l.cols <= 64) info = !factorize_narrow(l);
  else fortran<T>("pbtrf", 'L', n, l.cols - 1, l.data, l.cols, &info);
  if (info || std::isnan(std::real(l(n - 1, 0)))) call.fail();
}
THUNKS_KERNEL(pbtrf);

// `z` is a ring of the latest columns of Z, each from `band` above its diagonal to as far below.
template <class T>
FOR_EACH_VECTOR_WIDTH void pull_back(Matrix<T> l, Matrix<T> h, Matrix<T> z, Matrix<T> ab, bool lower) {
  auto step = [=](int j, int band, int count) INLINED {
    int ring = z.rows - 1;
    Real<T> pivot = std::real(l(j, 0)), diagonal = std::real(h(j, 0)) / (2 * pivot);
    T* __restrict b = &z(j & ring, band);
    for (int d = 1; d <= count; ++d) b[d] = h(j, d) / (2 * pivot);
    for (int e = count; e > 0; --e) {
      T *later = &z((j + e) & ring, band - e), factor = l(j, e) / pivot;
      for (int d = 1; d <= count; ++d) b[d] -= later[d] * factor;
    }
    for (int d = count; d > 0; --d) {
      diagonal -= std::real(conjugate(l(j, d) / pivot) * b[d]);
      z((j + d) & ring, band - d) = conjugate(b[d]);
      stored(ab, lower, j, d) = Real<T>(2) * (lower ? b[d] : conjugate(b[d]));
    }
    stored(ab, lower, j, 0) = b[0] = diagonal;
  };
  int n = l.rows, whole = std::max(n - l.cols + 1, 0);  // columns that end inside the matrix
  for (int j = n - 1; j >= whole; --j) step(j, l.cols - 1, n - 1 - j);
  with_width(l.cols, [=](int width) INLINED {
    for (int j = whole - 1; j >= 0; --j) step(j, width - 1, width - 1);
  });
}

template <class T> void pbtrf_pullback(Call& call) {
  auto l = call.operand<T>(0), ab = call.result<T>(0);
  bool lower = call.flag("lower");
  int n = l.rows, columns = 1;
  while (columns < l.cols) columns *= 2;
  Matrix<T> z{call.scratch<T>(Index(columns) * (2 * l.cols - 1)), columns, 2 * l.cols - 1};
  for (int d = 1; d < l.cols; ++d)  // outside the matrix
    std::fill_n(lower ? &ab(d, std::max(n - d, 0)) : &ab(l.cols - 1 - d, 0), std::min(d, n), T(0));
  pull_back(l, call.operand<T>(1), z, ab, lower);
}
THUNKS_KERNEL(pbtrf_pullback);

// Row i of `f` holds that of A from column i - lower on. The entries before its diagonal have been
// eliminated by step i, so that step's multipliers take their place.
template <class T> FOR_EACH_VECTOR_WIDTH void eliminate(Matrix<T> f, int lower, int* pivots) {
  auto size = [](T x) { return std::abs(std::real(x)) + std::abs(std::imag(x)); };
  int n = f.rows, upper = f.cols - 2 * lower - 1, reach = 0;  // the last column that a pivot's row has filled
  for (int j = 0; j < n; ++j) {
    auto row = [=](int d) { return &f(j + d, lower - d); };  // from column j on
    int count = std::min(lower, n - 1 - j), pivot = 0;
    for (int d = 1; d <= count; ++d)
      if (size(*row(d)) > size(*row(pivot))) pivot = d;
    reach = std::max(reach, std::min(j + pivot + upper, n - 1));
    if ((pivots[j] = pivot)) std::swap_ranges(row(0), row(0) + reach - j + 1, row(pivot));
    T* top = row(0);
    for (int d = 1; d <= count; ++d) {
      T *__restrict below = row(d), factor = *top == T(0) ? *below : *below / *top;
      for (int c = 1; c <= reach - j; ++c) below[c] -= factor * top[c];
      f(j, d - 1) = factor;
    }
    std::fill(&f(j, count), top, T(0));
  }
}

template <class T> void gbtrf(Call& call) {
  auto ab = call.operand<T>(0), f = call.result<T>(0);
  int n = f.rows, lower = call.flag("lower");
  for_spans(n, 32.0 * f.size(), [=](Span rows) {
    for (int i = rows.first; i < rows.end(); ++i)
      for (int c = 0, j = i - lower; c < f.cols; ++c, ++j)
        f(i, c) = c < ab.rows && 0 <= j && j < n ? ab(ab.rows - 1 - c, j) : T(0);
  });
  eliminate(f, lower, call.result<int>(1).data);
}
THUNKS_KERNEL(gbtrf);

template <class T> void gbtrs(Call& call) {
  auto f = call.operand<T>(0), x = call.result<T>(0, 2);
  auto pivots = call.operand<int>(1);
  int n = f.rows, lower = call.flag("lower");
  bool transpose = call.flag("transpose");
  if (transpose) substitute(f, lower, x, false);
  for (int step = 0; step < n; ++step) {
    int j = transpose ? n - 1 - step : step, count = std::min(lower, n - 1 - j), pivot = pivots[j];
    if (pivot < 0 || pivot > count) return call.fail();
    if (pivot && !transpose) std::swap_ranges(&x(j, 0), &x(j + 1, 0), &x(j + pivot, 0));
    for (int d = 1; d <= count; ++d)
      if (x.cols == 1) x[transpose ? j : j + d] -= f(j, d - 1) * x[transpose ? j + d : j];
      else subtract_row(x, transpose ? j : j + d, f(j, d - 1), transpose ? j + d : j);
    if (pivot && transpose) std::swap_ranges(&x(j, 0), &x(j + 1, 0), &x(j + pivot, 0));
  }
  if (!transpose) substitute(f, lower, x, true);
}
THUNKS_KERNEL(gbtrs);

}  // namespace
}  // namespace thunks
