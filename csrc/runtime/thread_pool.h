#pragma once

#include <sys/types.h>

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
// and then steals from the ends of the others' queues. A loop waits for tasks and never for threads,
// so a worker that is asleep, descheduled or lost in a fork delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(queues_.size()); }

  // Calls task(index, thread) for each index below `count`. One caller at a time; tasks do not throw.
  template <class Task> void parallel_for(int count, const Task& task) {
    if (count <= 1 || threads() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    dispatch(count, &task,
             [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

 private:
  using Invoke = void (*)(const void* task, int index, int thread);
  struct alignas(128) TaskQueue {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };
  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void dispatch(int count, const void* task, Invoke invoke);
  void run_tasks(int thread);
  void worker_loop(int thread);
  void stop();

  std::vector<TaskQueue> queues_;
  std::unique_ptr<Workers> workers_;
  pid_t owner_pid_;
  alignas(128) std::atomic<uint64_t> generation_{0};
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace forerun
