// Parallel loops on XLA's pool, and ways to cut a matrix into pieces for them.
//
// `work` is a time, in multiplications of doubles inside a large product.
#pragma once

#include <algorithm>
#include <cstddef>

struct XLA_FFI_CallFrame;

namespace thunks {

using Index = std::ptrdiff_t;

// While it lives, this thread may call OpenBLAS, and its loops use the pool that runs `frame`.
struct OnPool {
  explicit OnPool(const XLA_FFI_CallFrame& frame);
  OnPool(const OnPool&) = delete;
  ~OnPool();
};

// Whether `work` would gain from a second thread, if there were one.
bool is_worth_sharing(double work);

// How many of the threads that the caller may use are worth waking for `work`. At least 1.
int threads_for(double work);

// Into how many equal pieces to cut `work`.
int pieces_for(double work);

void run_loop(Index count, int threads, void (*body)(const void*, Index), const void* closure);

// Calls f(0), ..., f(count - 1), started in this order by whichever thread is free. Loops nest:
// threads that this one cannot keep busy are left to those inside it.
template <class F> void parallel_for(Index count, double work, F f) {
  int threads = int(std::min<Index>(count, threads_for(work)));
  if (threads > 1)
    return run_loop(count, threads, [](const void* g, Index i) { (*static_cast<const F*>(g))(i); }, &f);
  for (Index i = 0; i < count; ++i) f(i);
}

struct Span {
  int first, size;
  int end() const { return first + size; }
};

// Piece i of n lines. It starts at a multiple of 16, which suits BLAS's kernels, and may be empty.
inline Span piece(int n, int count, Index i) {
  auto edge = [=](Index k) { return k == count ? n : std::min(n, int((k * n / count + 8) / 16 * 16)); };
  return {edge(i), edge(i + 1) - edge(i)};
}

// Calls f(span) for pieces of n lines.
template <class F> void for_spans(int n, double work, F f) {
  int count = pieces_for(work);
  parallel_for(count, work, [&](Index i) {
    if (Span span = piece(n, count, i); span.size) f(span);
  });
}

// Calls f(rows, columns) for tiles of an m x n matrix. The squarest tiles read the least.
template <class F> void for_tiles(int m, int n, double work, F f) {
  int count = pieces_for(work), down = 1;
  auto perimeter = [=](int p) { return double(m) / p + double(n) * p / count; };
  for (int p = 2; p <= count; ++p)
    if (count % p == 0 && perimeter(p) < perimeter(down)) down = p;
  parallel_for(count, work, [&](Index i) {
    Span rows = piece(m, down, i % down), columns = piece(n, count / down, i / down);
    if (rows.size && columns.size) f(rows, columns);
  });
}

// The same for the tiles on and below the diagonal. Those on it are half the work, so come last.
template <class F> void for_lower_tiles(int n, double work, F f) {
  int count = pieces_for(work), side = 1;
  while (count > 1 && side * side < 2 * count) ++side;
  parallel_for(side * (side + 1) / 2, work, [&](Index k) {
    Index distance = side - 1;  // from the diagonal
    for (; k >= side - distance; --distance) k -= side - distance;
    Span rows = piece(n, side, k + distance), columns = piece(n, side, k);
    if (rows.size && columns.size) f(rows, columns);
  });
}

}  // namespace thunks
