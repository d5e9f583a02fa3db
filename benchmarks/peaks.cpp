// What this machine can do at most, for floors.py: the time to read memory, and to multiply in registers.
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));
volatile float sink;

template <class Work> double seconds(int threads, Work work) {
  const auto began = std::chrono::steady_clock::now();
  std::vector<std::thread> all;
  for (int thread = 0; thread < threads; ++thread) all.emplace_back(work, thread);
  for (std::thread& one : all) one.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

}  // namespace

// Each thread reads `streams` parts of its share side by side.
extern "C" double bytes_per_second(int threads, int streams) {
  constexpr size_t kBytes = size_t(2) << 30;
  static char* const memory = [] {
    void* mapping = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
    madvise(mapping, kBytes, MADV_HUGEPAGE);
#endif
    return static_cast<char*>(std::memset(mapping, 1, kBytes));
  }();
  const size_t part = kBytes / threads / streams / 64 * 64;
  return double(part) * threads * streams / seconds(threads, [&](int thread) {
           uint64_t sum = 0;
           for (size_t at = 0; at < part; at += 64)
             for (int stream = 0; stream < streams; ++stream) {
               const char* line = memory + (thread * streams + stream) * part + at;
               __builtin_prefetch(line + 4096);
               sum += *reinterpret_cast<const uint64_t*>(line);
             }
           sink = float(sum);
         });
}

extern "C" double multiply_adds_per_second(int threads) {
  constexpr int kSums = 12, kSteps = 10'000'000;
  return double(kSums) * kLanes * kSteps * threads / seconds(threads, [](int) {
           Vec sums[kSums];
           for (Vec& sum : sums) sum = Vec{} + sink;
           const Vec half = Vec{} + 0.5f;
           for (int step = 0; step < kSteps; ++step)
#pragma GCC unroll 12
             for (Vec& sum : sums) sum = sum * half + half;
           for (Vec sum : sums) sink = sum[0];
         });
}
