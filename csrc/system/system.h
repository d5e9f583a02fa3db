// All that the C++ asks of the operating system. posix.cpp has it for Linux and macOS, and windows.cpp for Windows.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace forerun::sys {

#if defined(_WIN32)
constexpr bool kMustCommit = true;
#else
constexpr bool kMustCommit = false;
#endif

#if defined(__APPLE__) && defined(__aarch64__)
constexpr size_t kCacheLine = 128;
#else
constexpr size_t kCacheLine = 64;
#endif

// Addresses for zeroed memory. It takes no room until it is written, and must be committed before it is touched.
std::shared_ptr<std::byte> reserve(size_t bytes, bool huge_pages = true);

// Windows sets room aside for committed memory, written or not, and this throws std::bad_alloc if it has none.
// Elsewhere it does nothing.
void commit(std::byte* start, size_t bytes);

// Gives back the pages that lie wholly within a range. What they held is lost, and they must be committed again.
void decommit(std::byte* start, size_t bytes);

// Maps parts of an open file.
//
// On Linux and macOS a page that the file no longer has, because it was cut short or its disk is gone, reads as zeros,
// and `has_lost_pages` tells the reader to discard its result. Windows lets no one cut a mapped file short.
class MappedFile {
 public:
  // A descriptor, or on Windows a handle. It stays the caller's, must be open during `map`, and may close before a
  // mapping.
  explicit MappedFile(intptr_t file) : file_(file) {}

  // Writes go to a private copy, for which Windows commits the whole length at once.
  std::shared_ptr<std::byte> map(size_t offset, size_t bytes, bool is_writable) const;
  bool has_lost_pages() const { return *lost_; }

 private:
  intptr_t file_;
  std::shared_ptr<std::atomic<bool>> lost_ = std::make_shared<std::atomic<bool>>(false);
};

long process_id();

// As pthread_atfork. Windows has no fork.
void at_fork(void (*before)(), void (*after)());

// Asks that the calling thread be kept off the efficiency cores.
void prefer_fast_cores();

// Arm's optional instructions, which only the system can tell. The processor itself tells x86's.
struct ArmFeatures {
  bool dot_product = false, i8mm = false;
};
ArmFeatures arm_features();

}  // namespace forerun::sys
