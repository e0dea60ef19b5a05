// LU factors and what is computed from them. The factors are stored by columns, as Fortran's.
#include "blas.h"

namespace thunks {
namespace {

// Pivots count from 0, as JAX's do. They are part of a pytree, so anything may have changed them.
bool are_in_range(Matrix<int> pivots) {
  return std::all_of(pivots.data, pivots.data + pivots.cols,
                     [=](int p) { return 0 <= p && p < pivots.cols; });
}

// Applies the exchanges to n lines, where entry k of line i is data[i * stride + k].
template <class T> void exchange(T* data, Index stride, Matrix<int> pivots, bool backward) {
  for (int step = 0, n = pivots.cols; step < n; ++step) {
    int i = backward ? n - 1 - step : step;
    if (pivots[i] != i)
      std::swap_ranges(data + i * stride, data + (i + 1) * stride, data + pivots[i] * stride);
  }
}

// Panel by panel. One thread updates and factorizes the next panel while the others update the
// rest of the matrix, so that they do not wait for it.
template <class T> void factorize(int n, T* a, int* pivots) {
  int block = threads_for(work<T>(n, n, n) / 12) == 1 ? n : std::clamp(n / 256 * 16, 32, 256);
  auto panel = [=](int k) {
    int size = std::min(block, n - k), info;
    fortran<T>("getrf", n - k, size, at(a, n, k, k), n, pivots + k, &info);
    for (int i = k; i < k + size; ++i) pivots[i] += k;
  };
  auto swap_rows = [=](Span columns, int first, int end) {
    fortran<T>("laswp", columns.size, at(a, n, 0, columns.first), n, first + 1, end, pivots, 1);
  };
  panel(0);
  for (int k = 0, next = block; next < n; k = next, next += block) {
    int width = 3 * block, rest = std::min(next + block, n);
    parallel_for(1 + (n - rest + width - 1) / width, work<T>(n - k, n - next, block), [=](Index i) {
      int first = i ? rest + int(i - 1) * width : next, size = i ? std::min(width, n - first) : rest - next;
      swap_rows({first, size}, k, next);
      Blas<T>::trsm('L', 'L', 'N', 'U', block, size, 1, at(a, n, k, k), n, at(a, n, k, first), n);
      Blas<T>::gemm('N', 'N', n - next, size, block, -1, at(a, n, next, k), n, at(a, n, k, first), n,
                    1, at(a, n, next, first), n);
      if (i == 0) panel(next);
    });
  }
  parallel_for((n - 1) / block, 16.0 * n * n, [=](Index i) {
    swap_rows({int(i) * block, block}, int(i + 1) * block, n);
  });
}

// The factors of Aᵀ would need no transpose, but would pivot on columns, which is less accurate
// where they differ in scale. A zero pivot is no failure: the determinant is zero.
template <class T> void getrf(Call& call) {
  auto lu = call.result<T>(0, 0), diagonal = call.result<T>(1);
  auto pivots = call.result<int>(2), permutation = call.result<int>(3);
  int n = lu.rows;
  transpose(lu);
  factorize(n, lu.data, pivots.data);
  for (int i = 0; i < n; ++i) diagonal[i] = lu(i, i), permutation[i] = i, --pivots[i];
  if (!are_in_range(pivots)) return call.fail();
  exchange(permutation.data, 1, pivots, false);
}
THUNKS_KERNEL(getrf);

// A X = B or Aᵀ X = B, solved from the right for Xᵀ. With `rows`, the buffers hold Bᵀ and Xᵀ.
template <class T> void getrs(Call& call) {
  auto lu = call.operand<T>(0), x = call.result<T>(0, 2);
  auto pivots = call.operand<int>(1);
  if (!are_in_range(pivots)) return call.fail();
  bool rows = call.flag("rows"), transpose = call.flag("transpose");
  int n = lu.rows;
  auto permute = [&] {
    if (!rows) return exchange(x.data, x.cols, pivots, transpose);
    for (int i = 0; i < x.rows; ++i) exchange(&x(i, 0), 1, pivots, transpose);
  };
  if (!transpose) permute();
  for (bool lower : {!transpose, transpose}) {
    char half = lower ? 'L' : 'U', diagonal = lower ? 'U' : 'N';
    if (x.size() == n)
      fortran<T>("trsv", half, transpose ? 'T' : 'N', diagonal, n, lu.data, n, x.data, 1);
    else
      Blas<T>::trsm(rows ? 'L' : 'R', half, transpose == rows ? 'T' : 'N', diagonal, x.cols,
                 x.rows, T(1), lu.data, n, x.data, x.cols);
  }
  if (transpose) permute();
}
THUNKS_KERNEL(getrs);

// Solves Z L = U⁻¹ in place, as LAPACK's getri does, but in panels wide enough for a fast gemm.
template <class T> void getri(Call& call) {
  auto z = call.result<T>(0, 0);
  auto pivots = call.operand<int>(1);
  int n = z.rows, block = std::min(n, std::clamp(n / 128 * 16, 64, 256)), info = 0;
  for (int i = 0; i < n; ++i) info |= z(i, i) == T(0);
  if (info || !are_in_range(pivots)) return call.fail();
  invert_upper(n, z.data, n);
  Matrix<T> l{call.scratch<T>(Index(block) * n), block, n};
  for (int start = (n - 1) / block * block; start >= 0; start -= block) {
    int size = std::min(block, n - start), stop = start + size;
    for (int j = start; j < stop; ++j)
      for (int i = j + 1; i < n; ++i) l(j - start, i) = z(j, i), z(j, i) = 0;
    if (stop < n)
      Blas<T>::gemm('N', 'N', n, size, n - stop, T(-1), &z(stop, 0), n, &l(0, stop), n, T(1),
                 &z(start, 0), n);
    Blas<T>::trsm('R', 'L', 'N', 'U', n, size, T(1), &l(0, start), n, &z(start, 0), n);
  }
  exchange(z.data, n, pivots, true);
  if (!call.flag("transpose")) transpose(z);
}
THUNKS_KERNEL(getri);

// -Zᵀ G Zᵀ, which may overwrite G.
template <class T> void getri_pullback(Call& call) {
  auto z = call.operand<T>(0), g = call.operand<T>(1);
  int n = z.rows;
  T* half = call.scratch<T>(z.size());
  Blas<T>::gemm('N', 'T', n, n, n, 1, g.data, n, z.data, n, 0, half, n);
  Blas<T>::gemm('T', 'N', n, n, n, -1, z.data, n, half, n, 0, call.result<T>(0).data, n);
}
THUNKS_KERNEL(getri_pullback);

}  // namespace
}  // namespace thunks
