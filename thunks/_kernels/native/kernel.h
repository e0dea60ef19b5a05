// What a kernel is written with. A kernel is a function template on its first operand's element
// type. It handles one element of the batch, and may run on several threads at once:
//
//   template <class T> void potrf(Call& call) { ... }
//   THUNKS_KERNEL(potrf);
//
// Matrices are stored by rows, so Fortran sees their transposes.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "threads.h"

namespace thunks {

template <class T> using Real = decltype(std::abs(T()));
template <class T> constexpr bool is_complex = !std::is_same_v<T, Real<T>>;

// Becomes an exception in Python. It is for mistakes in a binding: bad numbers give NaN.
[[noreturn]] void raise(const char* what, const char* name);

// A vector is one row, and a scalar is one entry.
template <class T> struct Matrix {
  T* data;
  int rows, cols;

  T& operator()(Index i, Index j) const { return data[i * cols + j]; }
  T& operator[](Index i) const { return data[i]; }
  Index size() const { return Index(rows) * cols; }
};

class Call {
 public:
  // An operand is read only, unless a result overwrites it.
  template <class T> Matrix<T> operand(int i) { return view<T>(buffer(i, false, sizeof(T))); }
  template <class T> Matrix<T> result(int i) { return view<T>(buffer(i, true, sizeof(T))); }

  // Result `i`, holding a copy of operand `from`. Free where it overwrites that operand.
  template <class T> Matrix<T> result(int i, int from) {
    auto source = operand<T>(from), target = result<T>(i);
    if (source.size() != target.size()) raise("a result differs in size from", "its operand");
    if (source.data != target.data) std::copy_n(source.data, source.size(), target.data);
    return target;
  }

  // Uninitialized memory, which lasts until the kernel returns and is reused along the batch.
  template <class T> T* scratch(Index count) { return static_cast<T*>(allocate(count * sizeof(T))); }

  // A keyword of `call`: a bool, an int or a letter.
  virtual int flag(const char* name) = 0;

  // Fills every floating-point result with NaN, and every other with zero.
  virtual void fail() = 0;

 protected:
  ~Call() = default;
  virtual Matrix<char> buffer(int i, bool is_result, std::size_t itemsize) = 0;
  virtual void* allocate(std::size_t bytes) = 0;

 private:
  template <class T> static Matrix<T> view(Matrix<char> m) {
    return {reinterpret_cast<T*>(m.data), m.rows, m.cols};
  }
};

struct Kernel {
  using Function = void (*)(Call&);
  Kernel(const char* name, Function s, Function d, Function c, Function z);
  static Function of_reals(const char* name, bool is_double);
};

#define THUNKS_KERNEL(name)                                                                 \
  static const ::thunks::Kernel name##_kernel(#name, name<float>, name<double>,             \
                                              name<std::complex<float>>, name<std::complex<double>>)

#define EXPORT extern "C" __attribute__((visibility("default")))

// Compiles a function several times, and chooses among them as the library loads.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

// The name of a function in our copy of OpenBLAS, which the build renames where it can.
#ifdef __linux__
#define OPENBLAS(name) thunks_##name
#else
#define OPENBLAS(name) scipy_##name
#endif

void* routine(char prefix, const char* name);

namespace detail {
template <class A> void* address(A* pointer) { return const_cast<std::remove_const_t<A>*>(pointer); }
inline void* address(std::nullptr_t) { return nullptr; }
template <class A> void* address(A& value) {
  static_assert(!std::is_integral_v<A> || std::is_same_v<A, int> || std::is_same_v<A, char>,
                "Fortran takes an int or a char");
  return &value;
}
template <class> using Pointer = void*;
}  // namespace detail

// Calls OpenBLAS's routine for T, as in `fortran<T>("potrf", 'U', n, a.data, n, &info)`. The name
// is a literal. A pointer is passed as it is, and any other value by address. BLAS runs on this
// thread alone, so a large product should go through blas.h.
template <class T, class... Args> void fortran(const char* name, Args... args) {
  char prefix = "sdcz"[2 * is_complex<T> + std::is_same_v<Real<T>, double>];
  using Length = std::size_t;  // of each letter, of which no routine has more than four
  auto function = reinterpret_cast<void (*)(detail::Pointer<Args>..., Length, Length, Length, Length)>(
      routine(prefix, name));
  function(detail::address(args)..., 1, 1, 1, 1);
}

// The length that a workspace query returned. Single precision may have rounded it down.
template <class T> int workspace(T query) {
  double length = std::ceil(std::real(query) * (1.0 + std::numeric_limits<Real<T>>::epsilon()));
  return int(std::clamp<double>(length, 1, std::numeric_limits<int>::max()));
}

template <class T> T conjugate(T x) {
  if constexpr (is_complex<T>) return std::conj(x);
  else return x;
}

template <class T> bool is_finite(const T* data, Index count) {
  auto parts = reinterpret_cast<const Real<T>*>(data);
  int bad = 0;
  for (Index i = 0; i < count * (1 + is_complex<T>); ++i)
    bad |= !(std::abs(parts[i]) <= std::numeric_limits<Real<T>>::max());
  return !bad;
}

template <class T> bool is_finite(Matrix<T> a) { return is_finite(a.data, a.size()); }

// Whether one triangle of a square matrix is finite.
template <class T> bool is_finite(Matrix<T> a, bool lower) {
  for (int i = 0; i < a.rows; ++i)
    if (!(lower ? is_finite(&a(i, 0), i + 1) : is_finite(&a(i, i), a.cols - i))) return false;
  return true;
}

// Calls f(i, j) for all j < i < n, on several threads, and in tiles, so that both a(i, j) and
// a(j, i) stay in the cache.
template <class F> void below_diagonal(int n, F f) {
  constexpr int rows = 8, columns = 64;
  parallel_for((n + columns - 1) / columns, 16.0 * n * n, [=](Index strip) {
    for (int left = strip * columns, top = left; top < n; top += rows)
      for (int j = left; j < std::min(left + columns, n); ++j)
        for (int i = std::max(top, j + 1); i < std::min(top + rows, n); ++i) f(i, j);
  });
}

// Completes a symmetric or Hermitian matrix from one triangle.
template <class T> void mirror(Matrix<T> a, bool lower, bool hermitian = true) {
  auto image = [=](T x) { return hermitian ? conjugate(x) : x; };
  if (lower) below_diagonal(a.rows, [=](int i, int j) { a(j, i) = image(a(i, j)); });
  else below_diagonal(a.rows, [=](int i, int j) { a(i, j) = image(a(j, i)); });
  if (hermitian)
    for (int i = 0; i < a.rows; ++i) a(i, i) = std::real(a(i, i));
}

// Sets everything outside one triangle to zero, and with `strict` the diagonal too.
template <class T> void keep_triangle(Matrix<T> a, bool lower, bool strict = false) {
  for (int i = 0; i < a.rows; ++i) {
    T* row = &a(i, 0);
    if (lower) std::fill(row + std::min(i + !strict, a.cols), row + a.cols, T(0));
    else std::fill(row, row + std::min(i + strict, a.cols), T(0));
  }
}

// Transposes a square matrix in place.
template <class T> void transpose(Matrix<T> a) {
  below_diagonal(a.rows, [=](int i, int j) { std::swap(a(i, j), a(j, i)); });
}

// Fortran's name for a triangle of a matrix that is stored by rows.
inline char uplo(bool lower) { return lower ? 'U' : 'L'; }

}  // namespace thunks
