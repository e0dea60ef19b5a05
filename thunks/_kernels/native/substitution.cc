// Triangular solves.
#include "kernel.h"

namespace thunks {
namespace {

// op(A) X = B, which Fortran sees as Xᵀ op(Aᵀ) = Bᵀ. With `rows`, the buffers hold Bᵀ and Xᵀ.
template <class T> void trsm(Call& call) {
  auto a = call.operand<T>(0), x = call.result<T>(0, 1);
  bool rows = call.flag("rows"), transpose = call.flag("transpose");
  char half = uplo(call.flag("lower")), diagonal = call.flag("unit_diagonal") ? 'U' : 'N';
  int n = a.rows;
  if (x.size() == n)
    fortran<T>("trsv", half, transpose ? 'N' : 'T', diagonal, n, a.data, n, x.data, 1);
  else
    fortran<T>("trsm", rows ? 'L' : 'R', half, transpose != rows ? 'T' : 'N', diagonal, x.cols,
               x.rows, T(1), a.data, n, x.data, x.cols);
}
THUNKS_KERNEL(trsm);

}  // namespace
}  // namespace thunks
