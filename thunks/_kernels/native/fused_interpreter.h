// Runs a fused call's instructions. Like lanes.h, it is compiled once for each VECTOR_BYTES.
#pragma once

#include "lanes_cholesky.h"

namespace thunks {
namespace {

// y = f(x), a number at a time.
template <class E, class F> void map_numbers(F f, View<E> y, View<E> x) {
  for (int i = 0; i < y.rows; ++i)
    for (int j = 0; j < y.cols; ++j)
      for (int l = 0; l < lanes<E>; ++l) lane(y(i, j), l) = f(lane(x(i, j), l));
}

// Loads or stores `a`. An array that is no larger than `a` is shared by the batch.
template <bool out, class E>
INLINE void exchange_with(Matrix<Number<E>> array, View<E> a, Index first, Index last) {
  Index size = a.rows * a.cols, step = array.size() > size ? size : 0;
  if (array.size() < (last - 1) * step + size) raise("a fused call reaches beyond an", "array");
  Number<E>* own[lanes<E>];
  for (int l = 0; l < lanes<E>; ++l) own[l] = array.data + std::min(first + l, last - 1) * step;
  if (a.down == a.cols) return transfer<out>(a.data, own, 0, int(size));
  for (int i = 0; i < a.rows; ++i) transfer<out>(&a(i, 0), own, i * a.cols, a.cols);
}

// U = Lᵀ, from the upper triangle of `a`. If that is not positive definite, U is NaN.
template <class E> void upper_factor(View<E> u, View<E> a) {
  assign(u, a);
  factorize_upper(u);
  for (int l = 0; l < lanes<E>; ++l)
    if (!(lane(u(u.rows - 1, u.rows - 1), l) > 0)) spoil(u, l);
}

// A truth value is held as 0 or 1.
template <class E> void interpret(const Fused& program, E* memory, Index first, Index last) {
  using T = Number<E>;
  using V = Wide<E>;
  auto instructions = reinterpret_cast<const Instruction*>(program.code);
  auto view = [=](const Instruction::Place& p) {
    return View<E>{memory + p.start, p.down, p.across, p.rows, p.cols};
  };
  for (auto next = instructions; next != instructions + program.length; ++next) {
    auto [option, other] = next->options;
    View<E> y = view(next->result), a = view(next->operands[0]), b = view(next->operands[1]);
    const View<V> wy = y.wide(), wa = a.wide(), wb = b.wide();
    const V zero{}, one = all<V>(1);
#define EACH(value)                   \
  for (int i = 0; i < wy.rows; ++i)   \
    for (int j = 0; j < wy.cols; ++j) wy(i, j) = (value)
#define VECTOR(name, value) \
  case Operation::name: EACH(value); break
#define P wa(i, j)
#define Q wb(i, j)
#define SCALAR(name) \
  case Operation::name: map_numbers<E>([=](T p) { return std::name(p); }, y, a); break
    switch (next->operation) {
      case Operation::load: {
        auto array = program.call.operand<T>(option);
        if (option == 0) array = {array.data + other, y.rows, y.cols};
        exchange_with<false>(array, y, first, last);
        break;
      }
      case Operation::store: exchange_with<true>(program.call.result<T>(option), a, first, last); break;
      case Operation::copy: assign(y, a); break;
      case Operation::gather: {
        const std::int32_t* table = program.code + option;
        for (int i = 0; i < y.rows; ++i)
          for (int j = 0; j < y.cols; ++j) y.data[i * y.down + j] = memory[*table++];
        break;
      }
      case Operation::product: multiply(y, a, b); break;
      case Operation::solve:
        EACH(Q);
        substitute(a, option, y, other);
        break;
      case Operation::cholesky: upper_factor(y, a); break;
      case Operation::kernel:
        for (int l = 0; l < lanes<E>; ++l)
          run_kernel(program.code + option, &lane(a(0, 0), l), &lane(y(0, 0), l), lanes<E>);
        break;
      case Operation::select: {
        View<V> wc = view(next->operands[2]).wide();
        EACH(P == 0 ? Q : wc(i, j));
        break;
      }
      VECTOR(add, P + Q);
      VECTOR(sub, P - Q);
      VECTOR(mul, P * Q);
      VECTOR(div, P / Q);
      VECTOR(max, (P > Q) | (P != P) ? P : Q);
      VECTOR(min, (P < Q) | (P != P) ? P : Q);
      VECTOR(lt, P < Q ? one : zero);
      VECTOR(le, P <= Q ? one : zero);
      VECTOR(eq, P == Q ? one : zero);
      VECTOR(ne, P != Q ? one : zero);
      VECTOR(neg, -P);
      VECTOR(abs, P <= 0 ? zero - P : P);
      VECTOR(sqrt, root(P));
      SCALAR(log);
      SCALAR(exp);
      SCALAR(sin);
      SCALAR(cos);
      SCALAR(tanh);
    }
#undef EACH
#undef VECTOR
#undef P
#undef Q
#undef SCALAR
  }
}

template <class E> void interpret_all(const Fused& program, Index first, Index last) {
  auto memory = static_cast<E*>(fused_memory(program.cells * sizeof(E)));
  for (; first < last; first += lanes<E>) interpret(program, memory, first, last);
}

template <class T> void interpreter(const Fused& program, Index first, Index last) {
  (program.in_lanes ? interpret_all<Vector<T>> : interpret_all<T>)(program, first, last);
}

}  // namespace
}  // namespace thunks
