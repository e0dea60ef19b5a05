// The one handler that XLA calls. It finds the kernel, and runs it on each element of the batch.
// It uses XLA's C interface alone, and only the oldest part, so one binary serves every jaxlib.
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "small.h"
#include "xla/ffi/api/c_api.h"

namespace thunks {
namespace {

using Functions = std::map<XLA_FFI_DataType, Kernel::Function>;

// Filled as the library loads, and only read afterwards.
auto& kernels() {
  static auto* table = new std::map<std::string, Functions, std::less<>>;
  return *table;
}

Kernel::Function find_kernel(std::string_view name, XLA_FFI_DataType dtype) {
  auto found = kernels().find(name);
  if (found == kernels().end()) raise("there is no such", "kernel");
  return found->second.at(dtype);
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

void* attribute(const XLA_FFI_CallFrame& frame, std::string_view name) {
  for (int i = 0; i < frame.attrs.size; ++i)
    if (std::string_view(frame.attrs.names[i]->ptr, frame.attrs.names[i]->len) == name)
      return frame.attrs.attrs[i];
  raise("the call lacks the flag", name.data());
}

int flag(const XLA_FFI_CallFrame& frame, const char* name) {
  return *static_cast<int32_t*>(static_cast<XLA_FFI_Scalar*>(attribute(frame, name))->value);
}

std::string_view kernel_name(const XLA_FFI_CallFrame& frame) {
  auto name = static_cast<XLA_FFI_ByteSpan*>(attribute(frame, "kernel"));
  return {name->ptr, name->len};
}

class Batch final : public Call {
 public:
  explicit Batch(const XLA_FFI_CallFrame& frame) : frame_(frame), rank_(flag("batch_rank")) {
    function_ = find_kernel(kernel_name(frame), whole(0, false).dtype);
  }

  Index size() const {
    Index count = 1;
    for (int axis = 0; axis < rank_; ++axis) count *= whole(0, true).dims[axis];
    return count;
  }

  // A guess at one element's work: a call's overhead, and a product or a pass for each operand.
  double work() const {
    double total = 1 << 13;
    for (int i = 0; i < frame_.args.size; ++i) {
      const XLA_FFI_Buffer& b = whole(i, false);
      double entries = 1, shortest = b.rank - rank_ < 2 ? 0 : b.dims[rank_];
      for (int axis = rank_; axis < b.rank; ++axis)
        entries *= b.dims[axis], shortest = std::min<double>(shortest, b.dims[axis]);
      total += entries * (shortest + 64);
    }
    return total;
  }

  void run(Index first, Index last) {
    for (element_ = first; element_ < last; ++element_) {
      blocks_used_ = 0;
      function_(*this);
    }
  }

  int flag(const char* name) override { return thunks::flag(frame_, name); }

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

// Runs the call with a kernel for small matrices, if one suits it. One that is too quick to share out
// takes no lock and allocates nothing.
bool execute_small(const XLA_FFI_CallFrame& frame) {
  const SmallKernel* kernel = small_kernel(kernel_name(frame));
  if (!kernel || std::max(frame.args.size, frame.rets.size) > Arguments::most) return false;
  auto dtype = static_cast<XLA_FFI_Buffer*>(frame.args.args[0])->dtype;
  if (dtype != XLA_FFI_DataType_F32 && dtype != XLA_FFI_DataType_F64) return false;

  Arguments arguments{};
  arguments.operand_count = frame.args.size, arguments.itemsize = itemsize(dtype);
  int rank = arguments.rank = flag(frame, "batch_rank");
  arguments.batch = static_cast<XLA_FFI_Buffer*>(frame.rets.rets[0])->dims;
  auto product = [](const int64_t* first, const int64_t* last) {
    return std::accumulate(first, last, Index(1), std::multiplies<>());
  };
  Index size = arguments.size = product(arguments.batch, arguments.batch + rank), entries = 0;
  auto describe = [&](void* pointer) -> Arguments::Buffer {
    auto& b = *static_cast<XLA_FFI_Buffer*>(pointer);
    if (b.dtype != dtype && b.dtype != XLA_FFI_DataType_S32 && b.dtype != XLA_FFI_DataType_PRED)
      raise("a buffer is read with the wrong", "dtype");
    Index count = product(b.dims, b.dims + rank), cols = b.rank > rank ? b.dims[b.rank - 1] : 1;
    Index rows = b.rank > rank ? product(b.dims + rank, b.dims + b.rank - 1) : 1;
    entries += rows * cols;
    return {static_cast<char*>(b.data), int(rows), int(cols),
            count == 1 ? 0 : rows * cols * Index(itemsize(b.dtype)),
            count == 1 || count == size ? nullptr : b.dims};
  };
  std::transform(frame.args.args, frame.args.args + frame.args.size, arguments.operands, describe);
  std::transform(frame.rets.rets, frame.rets.rets + frame.rets.size, arguments.results, describe);
  for (int i = 0; i < Arguments::most && kernel->flags[i]; ++i)
    arguments.flags[i] = flag(frame, kernel->flags[i]);
  if (!kernel->suits(arguments)) return false;

  auto run = dtype == XLA_FFI_DataType_F32 ? kernel->of_floats : kernel->of_doubles;
  double work = double(size) * entries * (arguments.operands[0].rows / 4 + 16);
  std::optional<OnPool> pool;
  if (is_worth_sharing(work)) pool.emplace(frame);
  share_out(run, arguments, work);
  return true;
}

// Whole elements are shared out first. The few that are left over share the threads between them.
void execute(const XLA_FFI_CallFrame& frame) {
  OnPool pool(frame);
  Batch batch(frame);
  Index size = batch.size();
  double work = batch.work();
  int threads = threads_for(size * work);
  if (size == 1 || threads == 1) return batch.run(0, size);

  auto share_out = [&](Index first, Index count) {
    Index chunks = std::min<Index>(count, 16 * threads);
    parallel_for(chunks, count * work, [&](Index i) {
      Batch(frame).run(first + i * count / chunks, first + (i + 1) * count / chunks);
    });
  };
  Index left_over = threads_for(work) > 1 ? size % threads : 0;
  share_out(0, size - left_over);
  share_out(size - left_over, left_over);
}

}  // namespace

void raise(const char* what, const char* name) {
  throw std::runtime_error(std::string("thunks: ") + what + " " + name);
}

Kernel::Kernel(const char* name, Function s, Function d, Function c, Function z) {
  kernels()[name] = {{XLA_FFI_DataType_F32, s}, {XLA_FFI_DataType_F64, d},
                     {XLA_FFI_DataType_C64, c}, {XLA_FFI_DataType_C128, z}};
}

Kernel::Function Kernel::of_reals(const char* name, bool is_double) {
  return find_kernel(name, is_double ? XLA_FFI_DataType_F64 : XLA_FFI_DataType_F32);
}

}  // namespace thunks

// The version of XLA's interface in the headers that this was built with.
extern "C" {
__attribute__((visibility("default"))) int thunks_ffi_version[] = {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
}

// The name of a kernel, or null after the last.
EXPORT const char* thunks_kernel(int i) {
  auto& all = thunks::kernels();
  return i < int(all.size()) ? std::next(all.begin(), i)->first.c_str() : nullptr;
}

EXPORT XLA_FFI_Error* thunks_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    // XLA refuses a handler that claims a newer version than its own.
    auto [major, built] = thunks_ffi_version;
    int minor = std::min(built, frame->api->api_version.minor_version);
    auto metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, major, minor};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  try {
    if (!thunks::execute_small(*frame)) thunks::execute(*frame);
    return nullptr;
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                   XLA_FFI_Error_Code_INTERNAL};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}
