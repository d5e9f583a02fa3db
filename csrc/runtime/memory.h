#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

namespace forerun {

// Zeroed memory that takes no room until it is written, in huge pages where the system has them.
inline std::shared_ptr<std::byte> map_memory(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t length = bytes + kHugePage;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(mapping, length, MADV_HUGEPAGE);
#endif
  std::byte* aligned = static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  return {aligned, [mapping, length](std::byte*) { munmap(mapping, length); }};
}

// Gives the system back those of its pages that lie wholly within a range of such memory. What they held is lost.
inline void discard_memory(std::byte* start, size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % page;
  if (bytes >= skipped + page) madvise(start + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

// For small blocks, and under the sanitizer, which sees the edges of heap blocks only.
inline std::shared_ptr<std::byte> heap_memory(size_t bytes) {
  return {new std::byte[bytes](), std::default_delete<std::byte[]>()};
}

// A bump allocator: consecutive pieces of large mappings, so that small matrices share huge pages and a
// prefetch that runs off the end of one starts on the next. A mapping goes with its last piece.
class Arena {
 public:
  std::shared_ptr<std::byte> allocate(size_t bytes) {
#if defined(FORERUN_SANITIZE)
    return heap_memory(bytes);
#endif
    constexpr size_t kMappingBytes = 256 << 20;
    bytes = aligned(bytes);
    std::shared_ptr<std::byte> mapping = current_.lock();
    if (!mapping || bytes > size_ - used_) {
      const size_t size = std::max(bytes, kMappingBytes);
      current_ = mapping = map_memory(size);
      size_ = size;
      used_ = 0;
    }
    used_ += bytes;
    return {mapping, mapping.get() + used_ - bytes};
  }

  // Takes back the end of the latest piece, which nothing has written to.
  void shrink(size_t from, size_t to) {
    if (!current_.expired()) used_ -= aligned(from) - aligned(to);
  }

 private:
  static size_t aligned(size_t bytes) { return (bytes + 63) / 64 * 64; }

  std::weak_ptr<std::byte> current_;
  size_t size_ = 0, used_ = 0;
};

// Working memory that grows to the largest size asked for. Growing discards what it held.
class Scratch {
 public:
  template <class T> T* reserve(size_t count) {
    if (count * sizeof(T) > size_) {
      const size_t size = count * sizeof(T);
#if defined(FORERUN_SANITIZE)
      memory_ = heap_memory(size);
      size_ = size;
#else
      memory_ = map_memory(2 * size);
      size_ = 2 * size;
#endif
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
};

}  // namespace forerun
