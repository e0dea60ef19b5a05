// A kernel that runs as one instruction of a fused call, on a copy of its cells.
#include <memory>

#include "fused.h"

namespace thunks {
namespace {

// As `Assembler.kernel` in ../fused.py writes it. A layout for each operand and result follows.
struct Description {
  char name[32];
  std::int32_t operands, results;
};
struct Layout { std::int32_t rows, cols, is_integer; };

// The interpreter holds an integer as a number. Here it has a number's room, and its own type.
template <class T> class InnerCall final : public Call {
 public:
  explicit InnerCall(const Description& description)
      : layouts_(reinterpret_cast<const Layout*>(&description + 1)),
        operands_(description.operands), count_(operands_ + description.results) {
    thread_local std::vector<char> memory;
    memory.resize(std::max<std::size_t>(memory.size(), start(count_) * sizeof(T)));
    memory_ = memory.data();
  }

  void load(const T* from, int step) {
    each(0, operands_, [&](auto& x) { x = *from, from += step; });
  }
  void store(T* to, int step) {
    each(operands_, count_, [&](auto& y) { *to = y, to += step; });
  }

  int flag(const char* name) override { raise("a kernel in a fused call has no flag", name); }
  void fail() override {  // for an integer, that is zero
    each(operands_, count_, [](auto& y) { y = std::numeric_limits<std::decay_t<decltype(y)>>::quiet_NaN(); });
  }

 private:
  Index start(int i) const {
    Index entries = 0;
    while (i--) entries += layouts_[i].rows * layouts_[i].cols;
    return entries;
  }

  template <class F> void each(int first, int last, F f) {
    for (int i = first; i < last; ++i) {
      char* data = memory_ + start(i) * sizeof(T);
      int size = layouts_[i].rows * layouts_[i].cols;
      if (layouts_[i].is_integer) std::for_each_n(reinterpret_cast<std::int32_t*>(data), size, f);
      else std::for_each_n(reinterpret_cast<T*>(data), size, f);
    }
  }

  Matrix<char> buffer(int i, bool is_result, std::size_t itemsize) override {
    if (is_result) i += operands_;
    if (i >= (is_result ? count_ : operands_)) raise("the call lacks a", "buffer");
    if (itemsize != (layouts_[i].is_integer ? sizeof(std::int32_t) : sizeof(T)))
      raise("a buffer is read with the wrong", "dtype");
    return {memory_ + start(i) * sizeof(T), layouts_[i].rows, layouts_[i].cols};
  }

  void* allocate(std::size_t bytes) override { return blocks_.emplace_back(new char[bytes + 1]).get(); }

  const Layout* layouts_;
  int operands_, count_;
  char* memory_;
  std::vector<std::unique_ptr<char[]>> blocks_;
};

}  // namespace

template <class T> void run_kernel(const std::int32_t* table, const T* operands, T* results, int step) {
  auto& description = *reinterpret_cast<const Description*>(table);
  InnerCall<T> call(description);
  call.load(operands, step);
  Kernel::of_reals(description.name, std::is_same_v<T, double>)(call);
  call.store(results, step);
}

template void run_kernel(const std::int32_t*, const float*, float*, int);
template void run_kernel(const std::int32_t*, const double*, double*, int);

}  // namespace thunks
