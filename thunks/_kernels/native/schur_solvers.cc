// Sylvester equations and square roots in Schur form, halved recursively so that gemm does the work.
//
// LAPACK's trsyl goes entry by entry, has no discrete form, and replaces every pivot that is small
// beside the whole matrix, which spoils a graded one.
#include "blas.h"

namespace thunks {
namespace {

template <class T> struct Block {
  T* data;
  int rows, cols, stride;

  T& operator()(Index i, Index j) const { return data[i * stride + j]; }
  Block part(int i, int j, int m, int n) const { return {&(*this)(i, j), m, n, stride}; }
  // Two diagonal blocks and the corner between them, without cutting a 2 x 2 block.
  int half() const { return rows / 2 + ((*this)(rows / 2, rows / 2 - 1) != T(0)); }
  Block head() const { return part(0, 0, half(), half()); }
  Block corner() const { return part(0, half(), half(), rows - half()); }
  Block tail() const { return part(half(), half(), rows - half(), rows - half()); }
  bool is_atom() const { return rows == 1 || (rows == 2 && (*this)(1, 0) != T(0)); }
};

template <class T> Block<T> whole(Matrix<T> a) { return {a.data, a.rows, a.cols, a.cols}; }

// C = alpha A B, plus C if `adds`.
template <class T> void multiply(Real<T> alpha, Block<T> a, Block<T> b, bool adds, Block<T> c) {
  if (Index(c.rows) * c.cols * a.cols > 256)
    return Blas<T>::gemm('N', 'N', c.cols, c.rows, a.cols, T(alpha), b.data, b.stride, a.data,
                      a.stride, T(adds), c.data, c.stride);
  for (int i = 0; i < c.rows; ++i)
    for (int j = 0; j < c.cols; ++j) {
      T sum = 0;
      for (int k = 0; k < a.cols; ++k) sum += a(i, k) * b(k, j);
      c(i, j) = (adds ? c(i, j) : T(0)) + alpha * sum;
    }
}

// Overwrites C with the X for which A X + X B = C, or A X B - X = C if there is a `product`.
template <class T> struct Sylvester {
  T* product;     // room for a matrix like X
  Real<T> noise;  // over a zero pivot, an entry up to this size gives zero

  void operator()(Block<T> a, Block<T> b, Block<T> c) const {
    if (a.is_atom() && b.is_atom()) return eliminate(a, b, c);
    if (b.is_atom() || (!a.is_atom() && a.rows >= b.rows)) {
      auto top = c.part(0, 0, a.half(), c.cols), rest = c.part(top.rows, 0, c.rows - top.rows, c.cols);
      (*this)(a.tail(), b, rest);
      multiply<T>(-1, a.corner(), product ? times(rest, b) : rest, true, top);
      (*this)(a.head(), b, top);
    } else {
      auto left = c.part(0, 0, c.rows, b.half()), rest = c.part(0, left.cols, c.rows, c.cols - left.cols);
      (*this)(a, b.head(), left);
      multiply<T>(-1, product ? times(a, left) : left, b.corner(), true, rest);
      (*this)(a, b.tail(), rest);
    }
  }

  Block<T> times(Block<T> a, Block<T> b) const {
    Block<T> c{product, a.rows, b.cols, b.cols};
    multiply<T>(1, a, b, false, c);
    return c;
  }

  T coefficient(Block<T> a, Block<T> b, int i, int j, int k, int l) const {
    if (product) return a(i, k) * b(l, j) - T(i == k && j == l);
    return (j == l ? a(i, k) : T(0)) + (i == k ? b(l, j) : T(0));
  }

  // At most four unknowns, by Gaussian elimination with complete pivoting.
  void eliminate(Block<T> a, Block<T> b, Block<T> c) const {
    int n = 0;
    T system[4][5], *unknowns[4];
    for (int i = 0; i < c.rows; ++i)
      for (int j = 0; j < c.cols; ++j, ++n) {
        for (int k = 0; k < c.rows; ++k)
          for (int l = 0; l < c.cols; ++l) system[n][k * c.cols + l] = coefficient(a, b, i, j, k, l);
        system[n][4] = *(unknowns[n] = &c(i, j));
      }
    for (int k = 0; k + 1 < n; ++k) {
      int row = k, column = k;
      for (int i = k; i < n; ++i)
        for (int j = k; j < n; ++j)
          if (std::abs(system[i][j]) > std::abs(system[row][column])) row = i, column = j;
      std::swap(system[k], system[row]);
      std::swap(unknowns[k], unknowns[column]);
      for (int i = 0; i < n; ++i) std::swap(system[i][k], system[i][column]);
      for (int i = k + 1; i < n; ++i) {
        T factor = system[i][k] / system[k][k];
        for (int j = k + 1; j < n; ++j) system[i][j] -= factor * system[k][j];
        system[i][4] -= factor * system[k][4];
      }
    }
    for (int k = n - 1; k >= 0; --k) {
      T x = system[k][4];
      for (int j = k + 1; j < n; ++j) x -= system[k][j] * *unknowns[j];
      *unknowns[k] = system[k][k] == T(0) && std::abs(x) <= noise ? T(0) : x / system[k][k];
    }
  }
};

template <class T> void trsyl(Call& call) {
  auto a = call.operand<T>(0), b = call.operand<T>(1), x = call.result<T>(0, 2);
  if (!is_finite(a) || !is_finite(b)) return call.fail();
  Sylvester<T> solve{call.flag("discrete") ? call.scratch<T>(x.size()) : nullptr, -1};
  solve(whole(a), whole(b), whole(x));
}
THUNKS_KERNEL(trsyl);

// The corner of the root solves R₁₁ R₁₂ + R₁₂ R₂₂ = T₁₂.
template <class T> void take_root(Block<T> t, Sylvester<T> solve) {
  if (!t.is_atom()) {
    auto head = t.head(), tail = t.tail(), corner = t.corner();
    take_root(head, solve), take_root(tail, solve);
    solve(head, tail, corner);
  } else if (t.rows == 1) {
    t(0, 0) = std::sqrt(T(0) + t(0, 0));  // the sum turns an imaginary part of -0 into +0
  } else if constexpr (!is_complex<T>) {  // [[a, b], [c, a]] has the eigenvalues a ± i √(-b c)
    T imaginary = std::sqrt(std::abs(t(0, 1))) * std::sqrt(std::abs(t(1, 0)));
    t(0, 0) = t(1, 1) = std::sqrt(std::complex<T>(t(0, 0), imaginary)).real();
    t(0, 1) /= 2 * t(0, 0), t(1, 0) /= 2 * t(0, 0);
  }
}

template <class T> void trsqrt(Call& call) {
  auto r = call.result<T>(0, 0);
  if (!is_finite(r)) return call.fail();
  Real<T> peak = 0;
  for (Index i = 0; i < r.size(); ++i) peak = std::max(peak, std::abs(r[i]));
  take_root(whole(r), {nullptr, r.rows * std::numeric_limits<Real<T>>::epsilon() * peak});
  if (!is_finite(r)) call.fail();
}
THUNKS_KERNEL(trsqrt);

}  // namespace
}  // namespace thunks
