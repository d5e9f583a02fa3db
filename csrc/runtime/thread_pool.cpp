#include "thread_pool.h"

#include <unistd.h>

#include <cfenv>
#include <chrono>

namespace forerun {
namespace {

// Long enough to bridge the Python between two passes, and short enough to leave an idle core alone.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr int kSpinsBeforeYield = 512;

// Waits a moment for `done`. Yielding lets another thread on this core make the progress we wait for.
template <class Done> bool spin(Done done) {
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

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(threads), helpers_(std::make_unique<Helpers>()), owner_(getpid()) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_->threads.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == owner_) stop();
  else static_cast<void>(helpers_.release());  // a forked child has no threads to join
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(helpers_->mutex);
    stopping_ = true;
    ++loops_;
  }
  helpers_->wake.notify_all();
  for (std::thread& helper : helpers_->threads) helper.join();
}

void ThreadPool::share(int count, const void* task, Invoke invoke) {
  task_ = task, invoke_ = invoke;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t first = uint64_t(count) * thread / threads(), end = uint64_t(count) * (thread + 1) / threads();
    runs_[thread].range.store(first | end << 32, std::memory_order_release);
  }
  ++loops_;
  if (sleepers_ > 0 && getpid() == owner_) {
    const std::lock_guard lock(helpers_->mutex);
    helpers_->wake.notify_all();
  }
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {}
}

void ThreadPool::work(int thread) {
  int finished = 0;
  for (int turn = 0; turn < threads(); ++turn) {
    std::atomic<uint64_t>& run = runs_[(thread + turn) % threads()].range;
    uint64_t range = run.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      const uint64_t rest = turn == 0 ? range + 1 : range - (uint64_t(1) << 32);
      if (!run.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
      // The loop cannot end while we hold one of its tasks, so task_ is the right one.
      invoke_(task_, int(turn == 0 ? uint32_t(range) : rest >> 32), thread);
      ++finished;
      range = run.load(std::memory_order_relaxed);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);
  for (uint64_t seen = 0;;) {
    auto called = [&] { return loops_ != seen; };
    if (!spin(called)) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin(called) && std::chrono::steady_clock::now() < deadline) {}
    }
    if (!called()) {
      std::unique_lock lock(helpers_->mutex);
      ++sleepers_;
      helpers_->wake.wait(lock, called);
      --sleepers_;
    }
    seen = loops_;
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace forerun
