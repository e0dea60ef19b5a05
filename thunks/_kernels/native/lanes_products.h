// The kernels of products.cc for small matrices.
#pragma once

#include "lanes_blas.h"

namespace thunks {
namespace {

// The first two flags say which buffers hold a transpose.
template <class E> View<E> product(Group<E>& g) {
  auto x = g.flags[0] ? g.operand(0).t() : g.operand(0), y = g.copy(1, g.flags[1]);
  auto z = g.space(x.rows, y.cols);
  multiply(z, x, y);
  return z;
}

template <class E> void gemm(Group<E>& g) { g.write(0, product(g)); }

template <class E> void gemmt(Group<E>& g) {
  bool lower = g.flags[2], strict = g.flags[3];
  auto z = product(g);
  keep_lower(lower ? z : z.t(), strict);
  g.write(0, z);
}

template <class E> void gemms(Group<E>& g) {
  auto z = product(g);
  mirror_lower(z.t());
  g.write(0, z);
}

template <class E> void trsm(Group<E>& g) {
  auto [rows, transpose, lower, unit_diagonal] = g.flags;
  auto a = g.operand(0), x = g.copy(1, rows);
  substitute(transpose ? a.t() : a, lower != transpose, x, unit_diagonal);
  g.write(0, rows ? x.t() : x);
}

}  // namespace
}  // namespace thunks
