// Stresses the thread pool, for ThreadSanitizer. Tasks write plain memory, so a missing fence shows as a race.
#include <chrono>
#include <cstdio>
#include <random>

#include "runtime/thread_pool.h"

using forerun::ThreadPool;

namespace {

// Each loop reads what other threads wrote in the loop before, as the operators of a pass do.
bool loops_agree(ThreadPool& pool, std::mt19937& random, int loops) {
  constexpr int kMostTasks = 70;
  std::vector<int> before(kMostTasks), after(kMostTasks), by_thread(pool.threads());
  int tasks = 0;
  for (int loop = 0; loop < loops; ++loop) {
    const int count = int(random() % kMostTasks);
    const auto task = [&](int index, int thread) {
      after[index] = before[(index + 1) % kMostTasks] + 1;
      ++by_thread[thread];
      pool.prefetch_when_idle(thread, reinterpret_cast<const std::byte*>(before.data()), 4096);
      if ((index + loop) % 16 == 0) std::this_thread::yield();  // so that others steal, even on one core
    };
    if (loop % 2) {
      pool.parallel_for(count, task);
    } else {
      pool.parallel_for(count, random() % (200 << 10), task);  // on some of the threads
    }
    for (int index = 0; index < count; ++index) {
      if (after[index] != before[(index + 1) % kMostTasks] + 1) return false;
    }
    tasks += count;
    before.swap(after);
    if (loop % 500 == 499) std::this_thread::sleep_for(std::chrono::milliseconds(3));  // the workers fall asleep
  }
  for (const int done : by_thread) tasks -= done;
  return tasks == 0;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  for (const int threads : {1, 2, 3, 8, 20}) {
    for (int round = 0; round < 20; ++round) ThreadPool unused(threads);
    ThreadPool pool(threads);
    bool agree = loops_agree(pool, random, 2000);
    std::thread([&] { agree &= loops_agree(pool, random, 1000); }).join();  // any one thread may be the caller
    if (!agree) {
      std::printf("with %d threads, a task was lost, ran twice, or was not waited for\n", threads);
      return 1;
    }
  }
  std::puts("the thread pool ran every task once");
}
