// The caller of a loop works on it too, and waits only for pieces that another thread has started.
// So a pool that is busy, or a machine that is, cannot stall it, and a thread that waits sleeps.
#include "threads.h"

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "xla/ffi/api/c_api.h"

namespace thunks {
namespace {

constexpr double least_work = 1 << 20;    // takes longer than waking a thread does
constexpr double ample_work = 1 << 29;    // loses next to nothing by being a piece of its own
constexpr int most_threads = 64;          // OpenBLAS has two buffers for each, and crashes without

// Keeps the threads inside kernels, over all of the process's calls, to `most_threads`.
class Seats {
 public:
  bool take(bool waits) {
    std::unique_lock lock(mutex_);
    if (waits) freed_.wait(lock, [&] { return free_ > 0; });
    return free_ > 0 && free_--;
  }

  void leave() {
    std::lock_guard lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  int free_ = most_threads;
  std::mutex mutex_;
  std::condition_variable freed_;
};
Seats& seats = *new Seats;  // never destroyed, since XLA's threads outlive the program's end

struct Share {
  const XLA_FFI_CallFrame* frame;
  int threads;
};
thread_local Share share{nullptr, 1};

bool succeeded(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api.XLA_FFI_Error_Destroy(&args);
  return !error;
}

// A helper may start after the loop has ended, so the last thread to let go of it deletes it.
struct Loop {
  Index count;
  void (*body)(const void*, Index);
  const void* closure;
  Share inside;
  std::atomic<int> helpers_wanted, holders{1};
  std::atomic<Index> next{0};
  Index done = 0;
  std::exception_ptr error{};
  std::mutex mutex{};
  std::condition_variable ended{};

  void work() {
    Share outside = std::exchange(share, inside);
    for (Index i; (i = next++) < count;) {
      wake_helper(), wake_helper();  // so that they wake each other, as a tree
      std::exception_ptr caught;
      try {
        body(closure, i);
      } catch (...) {
        caught = std::current_exception();
      }
      std::lock_guard lock(mutex);
      if (caught) error = std::move(caught);
      if (++done == count) ended.notify_one();
    }
    share = outside;
  }

  // Only for a thread that holds an unfinished piece, which keeps XLA's frame alive.
  void wake_helper() {
    if (helpers_wanted <= 0 || helpers_wanted-- <= 0) return;
    ++holders;
    const XLA_FFI_Api& api = *inside.frame->api;
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                          inside.frame->ctx, help, this};
    if (!succeeded(api, api.XLA_FFI_ThreadPool_Schedule(&args))) --holders;
  }

  static void help(void* pointer) {
    auto& loop = *static_cast<Loop*>(pointer);
    if (Index next = loop.next; next < loop.count && seats.take(false)) loop.work(), seats.leave();
    loop.let_go();
  }

  void let_go() {
    if (--holders == 0) delete this;
  }
};

}  // namespace

OnPool::OnPool(const XLA_FFI_CallFrame& frame) {
  int64_t threads = 1;  // and it stays so where XLA has no pool
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                          frame.ctx, &threads};
  succeeded(*frame.api, frame.api->XLA_FFI_ThreadPool_NumThreads(&args));
  share = {&frame, int(std::clamp<int64_t>(threads, 1, most_threads))};
  seats.take(true);
}

OnPool::~OnPool() {
  seats.leave();
  share = {nullptr, 1};
}

bool is_worth_sharing(double work) { return work >= 2 * least_work; }

int threads_for(double work) {
  return is_worth_sharing(work) ? int(std::min<double>(work / least_work, share.threads)) : 1;
}

// With several pieces each, the threads that keep their cores take over from those that do not.
int pieces_for(double work) {
  int threads = threads_for(work);
  return threads == 1 ? 1 : threads * int(std::clamp(work / ample_work / threads, 1.0, 4.0));
}

void run_loop(Index count, int threads, void (*body)(const void*, Index), const void* closure) {
  auto loop = new Loop{count, body, closure, {share.frame, share.threads / threads}, threads - 1};
  loop->work();
  std::unique_lock lock(loop->mutex);
  loop->ended.wait(lock, [&] { return loop->done == count; });
  std::exception_ptr error = std::move(loop->error);
  lock.unlock();
  loop->let_go();
  if (error) std::rethrow_exception(error);
}

}  // namespace thunks
