#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "../system/system.h"

namespace forerun {

// Zeroed memory that takes no room until it is written, in huge pages where the system has them.
inline std::shared_ptr<std::byte> map_memory(size_t bytes, bool huge_pages = true) {
  std::shared_ptr<std::byte> memory = sys::reserve(bytes, huge_pages);
  sys::commit(memory.get(), bytes);
  return memory;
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
      current_ = mapping = sys::reserve(size);
      size_ = size;
      used_ = 0;
    }
    sys::commit(mapping.get() + used_, bytes);
    used_ += bytes;
    return {mapping, mapping.get() + used_ - bytes};
  }

 private:
  static size_t aligned(size_t bytes) { return (bytes + sys::kCacheLine - 1) / sys::kCacheLine * sys::kCacheLine; }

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
