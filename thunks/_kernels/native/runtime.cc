// The one handler that XLA calls. It finds the kernel, and runs it on each element of the batch.
// It uses XLA's C interface alone, and only the oldest part, so one binary serves every jaxlib.
#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kernel.h"
#include "xla/ffi/api/c_api.h"

namespace thunks {
namespace {

struct Routine {
  void* address;
  int arguments;
};
using Functions = std::map<XLA_FFI_DataType, Kernel::Function>;

// Both are filled as the library loads, and only read afterwards.
auto& routines() {
  static auto* table = new std::unordered_map<std::string, Routine>;
  return *table;
}
auto& kernels() {
  static auto* table = new std::map<std::string, Functions, std::less<>>;
  return *table;
}

std::size_t itemsize(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_PRED: return 1;
    case XLA_FFI_DataType_S32: case XLA_FFI_DataType_F32: return 4;
    case XLA_FFI_DataType_S64: case XLA_FFI_DataType_F64: case XLA_FFI_DataType_C64: return 8;
    case XLA_FFI_DataType_C128: return 16;
    default: raise("a buffer has an unsupported", "dtype");
  }
}

template <class T> void fill_nan(Matrix<char> m, std::size_t bytes) {
  std::fill_n(reinterpret_cast<T*>(m.data), bytes / sizeof(T), std::numeric_limits<T>::quiet_NaN());
}

class Batch final : public Call {
 public:
  explicit Batch(const XLA_FFI_CallFrame& frame) : frame_(frame), rank_(flag("batch_rank")) {
    auto name = static_cast<XLA_FFI_ByteSpan*>(attribute("kernel"));
    auto found = kernels().find(std::string_view(name->ptr, name->len));
    if (found == kernels().end()) raise("there is no such", "kernel");
    function_ = found->second.at(whole(0, false).dtype);
  }

  Index size() const {
    Index count = 1;
    for (int axis = 0; axis < rank_; ++axis) count *= whole(0, true).dims[axis];
    return count;
  }

  // The longest side of any operand.
  Index side() const {
    Index longest = 1;
    for (int i = 0; i < frame_.args.size; ++i)
      for (int axis = rank_; axis < whole(i, false).rank; ++axis)
        longest = std::max<Index>(longest, whole(i, false).dims[axis]);
    return longest;
  }

  void run(Index first, Index last) {
    for (element_ = first; element_ < last; ++element_) {
      blocks_used_ = 0;
      function_(*this);
    }
  }

  int flag(const char* name) override {
    return *static_cast<int32_t*>(static_cast<XLA_FFI_Scalar*>(attribute(name))->value);
  }

  void fail() override {
    for (int i = 0; i < frame_.rets.size; ++i) {
      auto type = whole(i, true).dtype;
      auto m = buffer(i, true, itemsize(type));
      std::size_t bytes = m.size() * itemsize(type);
      if (type == XLA_FFI_DataType_F32 || type == XLA_FFI_DataType_C64) fill_nan<float>(m, bytes);
      else if (type == XLA_FFI_DataType_F64 || type == XLA_FFI_DataType_C128) fill_nan<double>(m, bytes);
      else std::memset(m.data, 0, bytes);
    }
  }

 private:
  void* attribute(const char* name) const {
    for (int i = 0; i < frame_.attrs.size; ++i)
      if (std::string_view(frame_.attrs.names[i]->ptr, frame_.attrs.names[i]->len) == name)
        return frame_.attrs.attrs[i];
    raise("the call lacks the flag", name);
  }

  const XLA_FFI_Buffer& whole(int i, bool is_result) const {
    if (i >= (is_result ? frame_.rets.size : frame_.args.size)) raise("the call lacks a", "buffer");
    return *static_cast<XLA_FFI_Buffer*>(is_result ? frame_.rets.rets[i] : frame_.args.args[i]);
  }

  Matrix<char> buffer(int i, bool is_result, std::size_t item) override {
    const XLA_FFI_Buffer& b = whole(i, is_result);
    if (item != itemsize(b.dtype)) raise("a buffer is read with the wrong", "dtype");
    Index rows = 1, cols = b.rank > rank_ ? b.dims[b.rank - 1] : 1;
    for (int axis = rank_; axis < b.rank - 1; ++axis) rows *= b.dims[axis];
    Index offset = 0, stride = rows * cols * item, rest = element_;
    for (int axis = rank_ - 1; axis >= 0; --axis) {  // an axis of size 1 is shared
      Index length = whole(0, true).dims[axis];
      if (b.dims[axis] != 1) offset += rest % length * stride;
      rest /= length;
      stride *= b.dims[axis];
    }
    return {static_cast<char*>(b.data) + offset, int(rows), int(cols)};
  }

  void* allocate(std::size_t bytes) override {
    if (blocks_used_ == blocks_.size()) blocks_.emplace_back();
    auto& [size, memory] = blocks_[blocks_used_++];
    if (!memory || size < bytes) memory.reset(new char[(size = bytes) + 1]);
    return memory.get();
  }

  const XLA_FFI_CallFrame& frame_;
  int rank_;
  Kernel::Function function_;
  Index element_ = 0;
  std::vector<std::pair<std::size_t, std::unique_ptr<char[]>>> blocks_;
  std::size_t blocks_used_ = 0;
};

// Chunks of a batch, taken by whichever thread comes. The caller takes them too, and waits only
// for those that were started, so a busy pool cannot stall it.
struct Shared {
  const XLA_FFI_CallFrame* frame;
  Index size, chunk;
  std::atomic<Index> next{0};
  Index done = 0;
  std::exception_ptr error;
  std::mutex mutex;
  std::condition_variable changed;

  void work() {
    for (Index first; (first = next.fetch_add(chunk)) < size;) {
      Index last = std::min(first + chunk, size);
      std::exception_ptr caught;
      try {
        Batch(*frame).run(first, last);
      } catch (...) {
        caught = std::current_exception();
      }
      std::lock_guard lock(mutex);
      if (caught) error = caught;
      if ((done += last - first) == size) changed.notify_all();
    }
  }
};

bool succeeded(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api.XLA_FFI_Error_Destroy(&args);
  return !error;
}

// BLAS uses threads of its own on large matrices. A batch of small ones is spread over XLA's.
void execute(const XLA_FFI_CallFrame& frame) {
  constexpr Index largest_serial_side = 64, work_of_a_chunk = 1 << 19;
  Batch batch(frame);
  Index side = batch.side(), size = batch.size();
  if (side > largest_serial_side) return batch.run(0, size);

  Index chunk = work_of_a_chunk / (side * side * side + 2048);
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args count{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                           frame.ctx, &threads};
  if (size < 4 * chunk || !succeeded(*frame.api, frame.api->XLA_FFI_ThreadPool_NumThreads(&count)))
    return batch.run(0, size);

  auto shared = std::make_shared<Shared>();
  shared->frame = &frame, shared->size = size, shared->chunk = chunk;
  using Share = std::shared_ptr<Shared>;
  auto task = [](void* share) { (*std::unique_ptr<Share>(static_cast<Share*>(share)))->work(); };
  for (Index i = 1; i < std::min<Index>(threads, size / chunk / 2); ++i) {
    auto share = new Share(shared);
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                          frame.ctx, task, share};
    if (!succeeded(*frame.api, frame.api->XLA_FFI_ThreadPool_Schedule(&args))) delete share;
  }
  shared->work();
  std::unique_lock lock(shared->mutex);
  shared->changed.wait(lock, [&] { return shared->done == size; });
  if (shared->error) std::rethrow_exception(shared->error);
}

}  // namespace

void raise(const char* what, const char* name) {
  throw std::runtime_error(std::string("thunks: ") + what + " " + name);
}

Kernel::Kernel(const char* name, Function s, Function d, Function c, Function z) {
  kernels()[name] = {{XLA_FFI_DataType_F32, s}, {XLA_FFI_DataType_F64, d},
                     {XLA_FFI_DataType_C64, c}, {XLA_FFI_DataType_C128, z}};
}

void* routine(char prefix, const char* name, int arguments) {
  std::string full = prefix + std::string(name);
  auto found = routines().find(full);
  if (found == routines().end()) raise("SciPy does not have", full.c_str());
  if (found->second.arguments != arguments) raise("wrong number of arguments to", full.c_str());
  return found->second.address;
}

void on_large_stack(void (*function)(void*), void* argument) {
  struct Task {
    void (*function)(void*);
    void* argument;
    std::exception_ptr error;
  } task{function, argument, nullptr};
  auto start = [](void* pointer) -> void* {
    auto& task = *static_cast<Task*>(pointer);
    try {
      task.function(task.argument);
    } catch (...) {
      task.error = std::current_exception();
    }
    return nullptr;
  };
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 32 << 20);
  int failed = pthread_create(&thread, &attributes, start, &task);
  pthread_attr_destroy(&attributes);
  if (failed) raise("could not start a", "thread");
  pthread_join(thread, nullptr);
  if (task.error) std::rethrow_exception(task.error);
}

}  // namespace thunks

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT void thunks_define(const char* name, void* address, int arguments) {
  thunks::routines()[name] = {address, arguments};
}

// The name of a kernel, or null after the last.
EXPORT const char* thunks_kernel(int i) {
  auto& all = thunks::kernels();
  return i < int(all.size()) ? std::next(all.begin(), i)->first.c_str() : nullptr;
}

EXPORT XLA_FFI_Error* thunks_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    // XLA refuses a handler that claims a newer version than its own.
    int minor = std::min(XLA_FFI_API_MINOR, frame->api->api_version.minor_version);
    auto metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  try {
    thunks::execute(*frame);
    return nullptr;
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                   XLA_FFI_Error_Code_INTERNAL};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}
