// The QR factors of a tall matrix, stored by columns, and products with Q.
#include "kernel.h"

namespace thunks {
namespace {

int panel_width(int n) { return std::min(n, std::clamp(n / 128 * 16, 32, 128)); }

// geqrt factorizes each panel with products, where geqrf goes column by column.
template <class T> void geqrf(Call& call) {
  auto a = call.operand<T>(0), qr = call.result<T>(0), tau = call.result<T>(1);
  int m = qr.cols, n = qr.rows, block = panel_width(n), info = 0;
  for (int top = 0; top < m; top += 16)  // few enough rows to stay in the cache
    for (int j = 0; j < n; ++j)
      for (int i = top; i < std::min(top + 16, m); ++i) qr(j, i) = a(i, j);
  Matrix<T> t{call.scratch<T>(Index(n) * block), n, block};
  fortran<T>("geqrt", m, n, block, qr.data, m, t.data, block, call.scratch<T>(t.size()), &info);
  for (int j = 0; j < n; ++j) tau[j] = t(j, j % block);
}
THUNKS_KERNEL(geqrf);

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
}  // namespace thunks
