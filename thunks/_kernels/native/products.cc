// BLAS. Fortran sees each matrix transposed, so X Y is asked for as Yᵀ Xᵀ.
#include "blas.h"

namespace thunks {
namespace {

// Blocks of op(X) op(Y), where a flag says that a buffer holds the transpose.
template <class T> struct Product {
  Matrix<T> x, y, z;
  bool transpose_x, transpose_y;

  explicit Product(Call& call)
      : x(call.operand<T>(0)), y(call.operand<T>(1)), z(call.result<T>(0)),
        transpose_x(call.flag("transpose_x")), transpose_y(call.flag("transpose_y")) {}

  void block(int top, int left, int rows, int cols) const {
    Blas<T>::gemm(transpose_y ? 'T' : 'N', transpose_x ? 'T' : 'N', cols, rows,
               transpose_x ? x.rows : x.cols, T(1), transpose_y ? &y(left, 0) : &y(0, left), y.cols,
               transpose_x ? &x(0, top) : &x(top, 0), x.cols, T(0), &z(top, left), z.cols);
  }

  void triangle(bool lower) const {
    for_lower_tiles(z.rows, work<T>(z.rows, z.rows, transpose_x ? x.rows : x.cols) / 2, [&](Span i, Span j) {
      if (!lower) std::swap(i, j);
      if (i.first == j.first) triangle(i.first, i.size, lower);
      else block(i.first, j.first, i.size, j.size);
    });
  }

  // Halving keeps the blocks large. The smallest ones, on the diagonal, are computed whole.
  void triangle(int first, int n, bool lower) const {
    if (n <= 128) return block(first, first, n, n);
    int half = n / 32 * 16;
    triangle(first, half, lower);
    if (lower) block(first + half, first, n - half, half);
    else block(first, first + half, half, n - half);
    triangle(first + half, n - half, lower);
  }
};

template <class T> void gemm(Call& call) {
  Product<T> product(call);
  product.block(0, 0, product.z.rows, product.z.cols);
}
THUNKS_KERNEL(gemm);

template <class T> void gemmt(Call& call) {
  Product<T> product(call);
  product.triangle(call.flag("lower"));
  keep_triangle(product.z, call.flag("lower"), call.flag("strict"));
}
THUNKS_KERNEL(gemmt);

template <class T> void gemms(Call& call) {
  Product<T> product(call);
  product.triangle(false);
  mirror(product.z, false, call.flag("hermitian"));
}
THUNKS_KERNEL(gemms);

// C = A A*, with `transpose` from a buffer that holds Aᵀ. Fortran computes Cᵀ from the former,
// and C from the latter.
template <class T> void syrk(Call& call) {
  auto a = call.operand<T>(0), c = call.result<T>(0);
  bool transpose = call.flag("transpose"), hermitian = is_complex<T> && call.flag("hermitian");
  int n = c.rows, k = transpose ? a.rows : a.cols;
  Blas<T>::syrk(hermitian, 'L', transpose ? 'N' : 'T', n, k, 1, a.data, a.cols, 0, c.data, n);
  if (hermitian && transpose)
    for (Index i = 0; i < n; ++i)
      for (Index j = i; j < n; ++j) c(i, j) = conjugate(c(i, j));
  mirror(c, false, hermitian);
}
THUNKS_KERNEL(syrk);

// C = A B* + B A*, stored as for syrk.
template <class T> void syr2k(Call& call) {
  auto a = call.operand<T>(0), b = call.operand<T>(1), c = call.result<T>(0);
  bool transpose = call.flag("transpose"), hermitian = is_complex<T> && call.flag("hermitian");
  int n = c.rows, k = transpose ? a.rows : a.cols;
  Blas<T>::syr2k(hermitian, 'L', transpose ? 'N' : 'T', n, k, 1, a.data, a.cols, b.data, b.cols, 0,
                 c.data, n);
  if (hermitian && transpose)
    for (Index i = 0; i < n; ++i)
      for (Index j = i; j < n; ++j) c(i, j) = conjugate(c(i, j));
  mirror(c, false, hermitian);
}
THUNKS_KERNEL(syr2k);

// A B, or with `rows` B A.
template <class T> void symm(Call& call) {
  auto a = call.operand<T>(0), b = call.operand<T>(1), c = call.result<T>(0);
  Blas<T>::symm(call.flag("hermitian"), call.flag("rows") ? 'L' : 'R', uplo(call.flag("lower")),
                c.cols, c.rows, 1, a.data, a.cols, b.data, b.cols, 0, c.data, c.cols);
}
THUNKS_KERNEL(symm);

// A + A*, which may overwrite A.
template <class T> void symmetrize(Call& call) {
  auto a = call.operand<T>(0), s = call.result<T>(0);
  bool hermitian = call.flag("hermitian");
  auto image = [=](T x) { return hermitian ? conjugate(x) : x; };
  below_diagonal(a.rows, [=](int i, int j) {
    T sum = a(i, j) + image(a(j, i));
    s(i, j) = sum, s(j, i) = image(sum);
  });
  for (int i = 0; i < a.rows; ++i) s(i, i) = a(i, i) + image(a(i, i));
}
THUNKS_KERNEL(symmetrize);

// op(A) B or op(A)⁻¹ B, in place. With `rows`, the buffer holds Bᵀ.
template <class T> void triangular(Call& call, decltype(Blas<T>::trmm) of_matrix, const char* of_vector) {
  auto a = call.operand<T>(0), b = call.result<T>(0, 1);
  bool rows = call.flag("rows"), transpose = call.flag("transpose");
  char half = uplo(call.flag("lower")), diagonal = call.flag("unit_diagonal") ? 'U' : 'N';
  int n = a.rows;
  if (b.size() == n)
    fortran<T>(of_vector, half, transpose ? 'N' : 'T', diagonal, n, a.data, n, b.data, 1);
  else
    of_matrix(rows ? 'L' : 'R', half, transpose != rows ? 'T' : 'N', diagonal, b.cols,
               b.rows, T(1), a.data, n, b.data, b.cols);
}

template <class T> void trmm(Call& call) { triangular<T>(call, Blas<T>::trmm, "trmv"); }
THUNKS_KERNEL(trmm);

template <class T> void trsm(Call& call) { triangular<T>(call, Blas<T>::trsm, "trsv"); }
THUNKS_KERNEL(trsm);

// Independent sums, so that the compiler may use vector instructions.
template <class R> double squares(const R* x, Index n, double scale) {
  constexpr int lanes = 16;
  double sums[lanes] = {}, total = 0;
  Index i = 0;
  for (; i + lanes <= n; i += lanes)
    for (int j = 0; j < lanes; ++j) sums[j] += (scale * x[i + j]) * (scale * x[i + j]);
  for (; i < n; ++i) total += (scale * x[i]) * (scale * x[i]);
  for (double sum : sums) total += sum;
  return total;
}

// Sums again at another scale if the squares were out of range. BLAS's own always scales.
template <class T> void nrm2(Call& call) {
  auto x = call.operand<T>(0);
  auto parts = reinterpret_cast<const Real<T>*>(x.data);
  Index n = x.size() * (1 + is_complex<T>);
  double sum = squares(parts, n, 1), scale = sum > 0x1p614 ? 0x1p-614 : sum < 0x1p-614 ? 0x1p614 : 1;
  call.result<Real<T>>(0)[0] = std::sqrt(scale == 1 ? sum : squares(parts, n, scale)) / scale;
}
THUNKS_KERNEL(nrm2);

}  // namespace
}  // namespace thunks
