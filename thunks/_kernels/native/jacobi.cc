// Jacobi's method for many real 2 x 2 or 3 x 3 matrices, as in portable/jacobi.py, which derives it.
//
// One call has many matrices, one in each row. A block of them is stored entry by entry, and
// the loops over its lanes have no branches, so that the compiler vectorizes them.
#include "kernel.h"

namespace thunks {
namespace {

constexpr int lanes = 16, most_sweeps = 16;

template <class R> struct Unitary {
  R g00, g01, g10, g11;

  // Multiplies the row (x, y) by it.
  void turn(R& x, R& y) const {
    R first = x * g00 + y * g10;
    y = x * g01 + y * g11, x = first;
  }
};

template <class R> R larger(R x, R y) { return x > y ? x : y; }
template <class R> R largest(R x, R y) { return larger(std::abs(x), std::abs(y)); }
template <class R> R normalizer(R peak) { return 1 / larger(peak, std::numeric_limits<R>::min()); }

// A = U diag Vᵀ. A symmetric matrix has no U of its own.
template <class R, int n, bool symmetric> struct Block {
  R a[n][n][lanes], u[n][n][lanes], v[n][n][lanes], scale[lanes];

  void load(int l, const R* x) {
    R peak = 0, root = std::ldexp(R(1), std::numeric_limits<R>::max_exponent / 2);
    for (int i = 0; i < n * n; ++i) peak = largest(peak, x[i]);
    bool is_good = is_finite(x, n * n);
    R factor = peak > root ? 1 / root : peak < 1 / root ? root : 1;
    for (int i = 0; i < n; ++i)
      for (int j = 0; j < n; ++j) {
        R entry = x[i * n + j] * factor, image = x[j * n + i] * factor;
        a[i][j][l] = !is_good ? 0 : symmetric ? (entry + image) / 2 : entry;
        u[i][j][l] = v[i][j][l] = i == j;
      }
    scale[l] = is_good ? factor : std::numeric_limits<R>::quiet_NaN();
  }

  bool is_diagonal(int i, int j, int l) const {
    R p = std::abs(a[i][i][l]), q = std::abs(a[j][j][l]);
    return largest(a[i][j][l], a[j][i][l]) <= std::numeric_limits<R>::epsilon() * (p < q ? p : q);
  }

  bool is_finished() const {
    int left = 0;
    for (int l = 0; l < lanes; ++l)
      left += !is_diagonal(0, 1, l) + !is_diagonal(n - 2, n - 1, l) + !is_diagonal(0, n - 1, l);
    return !left;
  }

  // Zeroes entries (i, j) and (j, i).
  template <int i, int j> void step() {
    for (int l = 0; l < lanes; ++l) {
      R p = a[i][i][l], c = a[i][j][l], d = a[j][i][l], q = a[j][j][l];
      bool skip = is_diagonal(i, j, l);
      Unitary<R> left{1, 0, 0, 1};
      if constexpr (!symmetric) {  // the polar factor makes the block symmetric
        R f = normalizer(larger(largest(p, q), largest(c, d)));
        R sign = (((p * f) * (q * f) < (c * f) * (d * f)) & !skip) ? -1 : 1;
        R x = skip ? 1 : p * f + sign * q * f, y = skip ? 0 : c * f - sign * d * f;
        R norm = std::sqrt(x * x + y * y);
        x /= norm, y /= norm;
        left = {x, y, -sign * y, sign * x};
        left.turn(p, d), left.turn(c, q);
      }
      c = skip ? 0 : c;
      R f = normalizer(largest((q - p) / 2, c)), h = (q - p) / 2 * f, off = c * f;
      R radius = std::sqrt(h * h + off * off), divisor = h + (h < 0 ? -radius : radius);
      R tangent = off / (divisor == 0 ? 1 : divisor), cosine = 1 / std::sqrt(1 + tangent * tangent);
      Unitary<R> right{cosine, tangent * cosine, -tangent * cosine, cosine};
      if constexpr (symmetric) left = right;
      else right.turn(left.g00, left.g01), right.turn(left.g10, left.g11);

      a[i][i][l] = p - tangent * c, a[j][j][l] = q + tangent * c, a[i][j][l] = a[j][i][l] = 0;
      if constexpr (constexpr int k = 3 - i - j; n == 3)
        right.turn(a[k][i][l], a[k][j][l]), left.turn(a[i][k][l], a[j][k][l]);
      for (int k = 0; k < n; ++k) {
        right.turn(v[k][i][l], v[k][j][l]);
        if constexpr (!symmetric) left.turn(u[k][i][l], u[k][j][l]);
      }
    }
  }

  // Eigenvalues ascend, and singular values descend.
  void store(int l, R* values, R* left, R* right) const {
    R keys[n], one = scale[l] / scale[l];
    for (int j = 0; j < n; ++j) keys[j] = symmetric ? a[j][j][l] : -std::abs(a[j][j][l]);
    for (int j = 0; j < n; ++j) {
      int place = 0;
      for (int i = 0; i < n; ++i) place += i < j ? keys[i] <= keys[j] : keys[i] < keys[j];
      values[place] = (symmetric ? keys[j] : -keys[j]) / scale[l];
      for (int i = 0; i < n; ++i) {
        left[i * n + place] = symmetric ? v[i][j][l] * one : u[i][j][l] * std::copysign(one, a[j][j][l]);
        if constexpr (!symmetric) right[place * n + i] = v[i][j][l] * one;
      }
    }
  }
};

template <class R, int n, bool symmetric>
FOR_EACH_VECTOR_WIDTH __attribute__((flatten)) void diagonalize(Call& call) {
  auto a = call.operand<R>(0), values = call.result<R>(0), left = call.result<R>(1);
  auto right = symmetric ? left : call.result<R>(2);
  Block<R, n, symmetric> block;
  for (Index first = 0; first < a.rows; first += lanes) {
    int count = std::min<Index>(lanes, a.rows - first);
    for (int l = 0; l < lanes; ++l) block.load(l, &a(first + std::min(l, count - 1), 0));
    for (int sweep = 0; sweep < most_sweeps && !block.is_finished(); ++sweep) {
      block.template step<0, 1>();
      if constexpr (n == 3) block.template step<1, 2>(), block.template step<2, 0>();
    }
    for (int l = 0; l < count; ++l)
      block.store(l, &values(first + l, 0), &left(first + l, 0), &right(first + l, 0));
  }
}

// Results: w and V if the matrices are `symmetric`, and else s, U and Vᵀ.
template <class T> void jacobi(Call& call) {
  if constexpr (is_complex<T>) raise("jacobi does not take a complex", "dtype");
  else if (bool symmetric = call.flag("symmetric"); call.operand<T>(0).cols == 4)
    symmetric ? diagonalize<T, 2, true>(call) : diagonalize<T, 2, false>(call);
  else symmetric ? diagonalize<T, 3, true>(call) : diagonalize<T, 3, false>(call);
}
THUNKS_KERNEL(jacobi);

}  // namespace
}  // namespace thunks
