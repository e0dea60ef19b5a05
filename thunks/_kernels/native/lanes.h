// What the small kernels are written with. It is compiled once for each VECTOR_BYTES.
//
// A kernel is a template on E, the type of an entry, and handles a `Group` of the batch:
//
// - If E is a vector, each of its lanes belongs to another matrix. Lanes never mix, so a matrix
//   that fails spoils no other, and a branch on the data becomes a `mask ? x : y`.
// - If E is a number, the group is one matrix, and a vector holds neighbours in one of its rows.
#pragma once

#include "small.h"

#define INLINE inline __attribute__((always_inline))

namespace thunks {
namespace {

template <class T, int bytes> struct VectorOf { typedef T type __attribute__((vector_size(bytes))); };
template <class T, int bytes = VECTOR_BYTES> using Vector = typename VectorOf<T, bytes>::type;

template <class E>
using Number = std::conditional_t<std::is_same_v<E, float> || std::is_same_v<E, Vector<float>>, float, double>;
template <class E> using Wide = Vector<Number<E>>;

template <class E> constexpr int lanes = sizeof(E) / sizeof(Number<E>);  // matrices in a group
template <class E> constexpr int grain = VECTOR_BYTES / sizeof(E);       // entries in a vector

template <class E> INLINE Number<E>& lane(E& x, int l) { return reinterpret_cast<Number<E>*>(&x)[l]; }
template <class E> INLINE E all(double x) { return Number<E>(x) - E{}; }
template <class E> INLINE E magnitude(E x) { return x > -x ? x : -x; }

template <class E> INLINE E root(E x) {
  if constexpr (lanes<E> == 1) return std::sqrt(x);
  else {
    E y;
#pragma omp simd
    for (int l = 0; l < lanes<E>; ++l) lane(y, l) = std::sqrt(lane(x, l));
    return y;
  }
}

template <class E> struct View {
  E* data;
  Index down, across;
  int rows, cols;

  INLINE E& operator()(Index i, Index j) const { return data[i * down + j * across]; }
  INLINE View t() const { return {data, across, down, cols, rows}; }
  INLINE View block(int i, int j, int m, int n) const { return {data + i * down + j * across, down, across, m, n}; }
  INLINE View from(int i, int j) const { return block(i, j, rows - i, cols - j); }
  INLINE View upside_down() const { return {&(*this)(rows - 1, 0), -down, across, rows, cols}; }
  INLINE View reversed() const { return upside_down().t().upside_down().t(); }
  INLINE View diagonal() const { return {data, 0, down + across, 1, rows}; }

  // As vectors. For one matrix, that is a view of a group's own memory, by rows, from a multiple of
  // `grain`. It reaches to the next multiple.
  INLINE View<Wide<E>> wide() const {
    constexpr int g = grain<E>;
    return {reinterpret_cast<Wide<E>*>(data), down / g, across, rows, (cols + g - 1) / g};
  }
};

template <class E> INLINE void fill(View<E> a, double x) {
  auto w = a.wide();
  for (int i = 0; i < w.rows; ++i)
    for (int j = 0; j < w.cols; ++j) w(i, j) = all<Wide<E>>(x);
}

// Exchanges the odd runs of `run` lanes in x with the even ones in y.
template <int run, class V, int... l> INLINE void trade(V& x, V& y, std::integer_sequence<int, l...>) {
  constexpr int n = sizeof...(l);
#ifdef __clang__
  V first = __builtin_shufflevector(x, y, (l & run ? n + l - run : l)...);
  y = __builtin_shufflevector(x, y, (l & run ? n + l : l + run)...);
#else
  using Order = decltype(x < y);
  V first = __builtin_shuffle(x, y, Order{(l & run ? n + l - run : l)...});
  y = __builtin_shuffle(x, y, Order{(l & run ? n + l : l + run)...});
#endif
  x = first;
}

// Transposes a square of vectors in registers.
template <class V, int run = 1> INLINE void turn(V* x) {
  if constexpr (constexpr int n = sizeof(V) / sizeof(x[0][0]); run < n) {
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i)
      if (!(i & run)) trade<run>(x[i], x[i + run], std::make_integer_sequence<int, n>());
    turn<V, 2 * run>(x);
  }
}

// a = b, for views that do not overlap. One matrix goes from columns to rows in squares, of which the
// last overlaps the one before.
template <class E, int bytes = VECTOR_BYTES> void assign(View<E> a, View<E> b) {
  if constexpr (constexpr int n = bytes / sizeof(E); lanes<E> == 1 && bytes >= 16) {
    if (a.across != 1) a = a.t(), b = b.t();
    if (a.across != 1 || b.down != 1 || std::min(a.rows, a.cols) < n) return assign<E, bytes / 2>(a, b);
    for (int top = 0; top < a.rows; top += n)
      for (int left = 0; left < a.cols; left += n) {
        int i = std::min(top, a.rows - n), j = std::min(left, a.cols - n);
        Vector<E, bytes> x[n];
#pragma GCC unroll 16
        for (int k = 0; k < n; ++k) std::memcpy(&x[k], &b(i, j + k), bytes);
        turn(x);
#pragma GCC unroll 16
        for (int k = 0; k < n; ++k) std::memcpy(&a(i + k, j), &x[k], bytes);
      }
  } else {
    for (int i = 0; i < a.rows; ++i)
      for (int j = 0; j < a.cols; ++j) a(i, j) = b(i, j);
  }
}

// Zeroes what is above the diagonal, and with `strict` the diagonal too.
template <class E> void keep_lower(View<E> a, bool strict = false) {
  for (int i = 0; i < a.rows; ++i) {
    int j = i + !strict;
    if (lanes<E> == 1 && a.across == 1)
      for (; j + grain<E> <= a.cols; j += grain<E>) std::memset(&a(i, j), 0, VECTOR_BYTES);
    for (; j < a.cols; ++j) a(i, j) = E{};
  }
}

template <class E> void mirror_lower(View<E> a) {
  constexpr int band = lanes<E> == 1 ? 8 : largest_side;
  for (int top = 0; top < a.rows; top += band) {
    int m = std::min(band, a.rows - top);
    if (top) assign(a.block(0, top, top, m), a.block(top, 0, m, top).t());
    for (int i = top + 1; i < top + m; ++i)
      for (int j = top; j < i; ++j) a(j, i) = a(i, j);
  }
}

// Fills the matrix in lane l with NaN.
template <class E> void spoil(View<E> a, int l) {
  for (int i = 0; i < a.rows; ++i)
    for (int j = 0; j < a.cols; ++j) lane(a(i, j), l) = std::numeric_limits<Number<E>>::quiet_NaN();
}

// Exchanges two rows of the matrix in lane l.
template <class E> INLINE void swap_rows(View<E> a, int i, int k, int l) {
  if (i == k) return;
  int j = 0;
  if (lanes<E> == 1 && a.across == 1)
    for (Wide<E> kept; j + grain<E> <= a.cols; j += grain<E>) {
      std::memcpy(&kept, &a(i, j), VECTOR_BYTES), std::memcpy(&a(i, j), &a(k, j), VECTOR_BYTES);
      std::memcpy(&a(k, j), &kept, VECTOR_BYTES);
    }
  for (; j < a.cols; ++j) std::swap(lane(a(i, j), l), lane(a(k, j), l));
}

// Copies `count` entries from the matrices' own memory to `packed`, or with `out` the other way. The
// last vector overlaps the one before, so that nothing beyond them is touched.
template <bool out, class E> INLINE void transfer(E* packed, Number<E>* const* own, Index start, int count) {
  using V = Wide<E>;
  constexpr int width = lanes<V>, group = lanes<E>;
  auto copy = [](void* ours, void* theirs, std::size_t bytes) {
    out ? std::memcpy(theirs, ours, bytes) : std::memcpy(ours, theirs, bytes);
  };
  if (count < width) {
#pragma GCC unroll 1
    for (int k = 0; k < width - 1 && k < count; ++k)
      for (int l = 0; l < group; ++l) copy(&lane(packed[k], l), own[l] + start + k, sizeof(Number<E>));
    return;
  }
  for (int next = 0; next < count; next += width) {
    int k = std::min(next, count - width);
    V x[group];
#pragma GCC unroll 16
    for (int l = 0; l < group; ++l)
      std::memcpy(&x[l], out ? static_cast<void*>(packed + k + l) : own[l] + start + k, sizeof(V));
    if constexpr (group > 1) turn(x);
#pragma GCC unroll 16
    for (int l = 0; l < group; ++l)
      std::memcpy(out ? static_cast<void*>(own[l] + start + k) : packed + k + l, &x[l], sizeof(V));
  }
}

// Consecutive elements of the batch. If they are too few, the last one fills the other lanes too.
// A result may share an operand's memory, so a kernel writes only after it has read.
template <class E> class Group {
  using T = Number<E>;

 public:
  Group(const Arguments& arguments, Index first, Index last, char* memory)
      : flags(arguments.flags), arguments_(arguments), first_(first), last_(last), free_(memory),
        end_(memory + group_bytes) {}

  const std::array<bool, Arguments::most> flags;

  // Uninitialized memory. Its rows do not start in the same few sets of the cache.
  INLINE View<E> space(int rows, int cols) {
    Index vectors = (cols + grain<E> - 1) / grain<E>;
    vectors += vectors % 8 == 0;
    View<E> a{reinterpret_cast<E*>(free_), vectors * grain<E>, 1, rows, cols};
    if ((free_ += rows * vectors * VECTOR_BYTES) > end_) raise("a small kernel is out of", "memory");
    return a;
  }

  // Operand i, to be read entry by entry.
  INLINE View<E> operand(int i) {
    auto& b = arguments_.operands[i];
    if constexpr (lanes<E> == 1) return {at<T>(b, 0), b.cols, 1, b.rows, b.cols};
    else return copy(i);
  }

  // A copy of operand i or of its transpose, in the group's own memory.
  View<E> copy(int i, bool transposed = false) {
    auto& b = arguments_.operands[i];
    View<E> a = lanes<E> == 1 && transposed ? space(b.cols, b.rows) : space(b.rows, b.cols);
    if constexpr (lanes<E> == 1) {
      if (a.cols % grain<E>) fill(a.from(0, a.cols / grain<E> * grain<E>), 0);
      if (transposed) return assign(a, operand(i).t()), a;
    }
    move<false>(a, b);
    return transposed ? a.t() : a;
  }

  void write(int i, View<E> a) {
    auto& b = arguments_.results[i];
    if (a.across == 1) return move<true>(a, b);
    if constexpr (lanes<E> == 1) assign(View<E>{at<T>(b, 0), b.cols, 1, b.rows, b.cols}, a);
    else {
      View<E> by_rows = space(a.rows, a.cols);
      assign(by_rows, a), move<true>(by_rows, b);
    }
  }

  // The integers that belong to lane l.
  const int* integer_operand(int i, int l) const { return at<int>(arguments_.operands[i], l); }
  int* integer_result(int i, int l) const { return at<int>(arguments_.results[i], l); }

 private:
  template <class U> INLINE U* at(const Arguments::Buffer& b, int l) const {
    return reinterpret_cast<U*>(arguments_.address(b, std::min(first_ + l, last_ - 1)));
  }

  template <bool out> void move(View<E> a, const Arguments::Buffer& b) {
    T* own[lanes<E>];
    for (int l = 0; l < lanes<E>; ++l) own[l] = at<T>(b, l);
    int runs = a.down == a.cols ? 1 : a.rows, length = a.down == a.cols ? a.rows * a.cols : a.cols;
    for (int i = 0; i < runs; ++i) transfer<out>(&a(i, 0), own, Index(i) * length, length);
  }

  const Arguments& arguments_;
  Index first_, last_;
  char *free_, *end_;
};

}  // namespace
}  // namespace thunks
