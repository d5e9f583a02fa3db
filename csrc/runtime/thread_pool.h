#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace forerun {

// Runs the tasks of a loop on the calling thread and the workers.
//
// Each thread starts on a queue of consecutive tasks, which keeps its memory reads sequential,
// and then steals from the ends of its neighbours' queues. A loop waits for tasks and never for threads,
// so a worker that is asleep, descheduled or lost in a fork delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(queues_.size()); }

  // The threads that a loop is worth. `work` is in bytes read, or what takes as long.
  int threads_for(size_t work) const { return int(std::clamp<size_t>(work / kLeastWork, 1, threads())); }

  // Into how many slices to cut each of `count` tasks, so that the threads end at nearly the same time.
  static int slices_for(int count, int threads) { return threads == 1 ? 1 : (4 * threads + count - 1) / count; }

  // Where a thread's queue starts.
  static int first_task(int count, int thread, int threads) { return int(int64_t(count) * thread / threads); }

  // Calls task(index, thread) for each index below `count`. One caller at a time; tasks do not throw.
  template <class Task> void parallel_for(int count, const Task& task) { run(count, threads(), task); }

  // The same on threads_for(work) threads.
  template <class Task> void parallel_for(int count, size_t work, const Task& task) {
    run(count, threads_for(work), task);
  }

  // A task may give its own thread something to prefetch, for the time that it waits for the others.
  void prefetch_when_idle(int thread, const std::byte* start, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(start);
    idle_[thread] = {address, address + std::min(bytes, kMostIdleBytes)};
  }

 private:
  static constexpr size_t kLeastWork = 16 << 10;       // about a microsecond, which is what a thread costs a loop
  static constexpr size_t kMostIdleBytes = 256 << 10;  // that stay in a core's second cache
  using Invoke = void (*)(const void* task, int index, int thread);
  struct alignas(128) TaskQueue {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };
  struct alignas(128) IdleReads {
    uintptr_t next = 0, end = 0;  // not pointers, since the memory may end sooner, or be gone
  };
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  template <class Task> void run(int count, int used, const Task& task) {
    if (count <= 1 || used == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    dispatch(count, std::min(count, used), &task,
             [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }
  void dispatch(int count, int used, const void* task, Invoke invoke);
  template <class Done> bool spin(int thread, Done done);
  void run_tasks(int thread);
  void worker_loop(int thread);
  void stop();

  std::vector<TaskQueue> queues_;
  std::vector<IdleReads> idle_;
  std::unique_ptr<Workers> workers_;
  long owner_pid_;
  alignas(128) std::atomic<uint64_t> generation_{0};
  std::atomic<int> used_{1};  // threads with a queue in this loop
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace forerun
