#include "thread_pool.h"

#include <chrono>

#include "../system/system.h"
#include "float_mode.h"

namespace forerun {
namespace {

// Long enough to bridge the Python between two passes, and short enough to leave an idle core alone.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr int kSpinsBeforeYield = 512;
constexpr int kNeighbours = 8;      // queues that a worker looks at; all looking at all would take quadratic time
constexpr uint32_t kMostTaken = 4;  // tasks at once, which nobody can then steal

}  // namespace

// Waits a moment for `done`. Yielding lets another thread on this core make the progress we wait for.
template <class Done> bool ThreadPool::spin(int thread, Done done) {
  for (IdleReads& reads = idle_[thread]; reads.next < reads.end;) {
    if (done()) return true;
    for (int line = 0; line < 8; ++line, reads.next += sys::kCacheLine)
      __builtin_prefetch(reinterpret_cast<void*>(reads.next));
  }
  for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

ThreadPool::ThreadPool(int threads)
    : queues_(threads), idle_(threads), workers_(std::make_unique<Workers>()), owner_pid_(sys::process_id()) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_->threads.emplace_back([this, thread] { worker_loop(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (sys::process_id() == owner_pid_) stop();
  else static_cast<void>(workers_.release());  // a forked child has no threads to join
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(workers_->mutex);
    stopping_ = true;
    ++generation_;
  }
  workers_->wake.notify_all();
  for (std::thread& worker : workers_->threads) worker.join();
}

void ThreadPool::dispatch(int count, int used, const void* task, Invoke invoke) {
  // Other cores hold these lines, and stores would fetch them one after another.
  for (int thread = 0; thread < used; ++thread) __builtin_prefetch(&queues_[thread], 1);
  __builtin_prefetch(&unfinished_, 1);
  task_ = task;
  invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  used_.store(used, std::memory_order_relaxed);
  for (int thread = 0; thread < used; ++thread) {
    const uint64_t first = first_task(count, thread, used), end = first_task(count, thread + 1, used);
    queues_[thread].range.store(first | end << 32, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0 && sys::process_id() == owner_pid_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  run_tasks(0);
  while (!spin(0, [&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {}
}

void ThreadPool::run_tasks(int thread) {
  const int used = used_.load(std::memory_order_relaxed);
  if (thread >= used) return;
  int finished = 0;
  // The caller looks at every queue, so that no task is left behind.
  for (int offset = 0; offset < (thread == 0 ? used : std::min(used, kNeighbours)); ++offset) {
    std::atomic<uint64_t>& queue = queues_[(thread + offset) % used].range;
    uint64_t range = queue.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      // Taking tasks waits for this thread's writes, so it takes a few of its own at once. It steals one at a time.
      const uint32_t front = uint32_t(range), end = uint32_t(range >> 32);
      const uint32_t count = offset == 0 ? std::clamp((end - front) / 3, 1u, kMostTaken) : 1,
                     first = offset == 0 ? front : end - 1;
      const uint64_t rest = offset == 0 ? range + count : range - (uint64_t(1) << 32);
      if (!queue.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      // The loop cannot end while we hold one of its tasks, so task_ is the right one.
      for (uint32_t index = first; index < first + count; ++index) invoke_(task_, int(index), thread);
      finished += count;
      range = queue.load(std::memory_order_relaxed);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::worker_loop(int thread) {
  DefaultFloatMode mode;
  sys::prefer_fast_cores();
  for (uint64_t seen = 0;;) {
    auto has_work = [&] { return generation_ != seen; };
    if (!spin(thread, has_work)) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin(thread, has_work) && std::chrono::steady_clock::now() < deadline) {}
    }
    if (!has_work()) {
      std::unique_lock lock(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(lock, has_work);
      --sleepers_;
    }
    seen = generation_;
    if (stopping_) return;
    run_tasks(thread);
  }
}

}  // namespace forerun
