#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__APPLE__)
#include <pthread/qos.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <cerrno>
#include <cstdint>
#include <map>
#include <mutex>
#include <new>
#include <system_error>

#include "system.h"

namespace forerun::sys {
namespace {

// A signal handler may not wait for a mutex. Whoever holds this lock reads no mapping, so it cannot fault.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {}
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

struct Range {
  uintptr_t start;
  std::atomic<bool>* lost;
};

SpinLock ranges_lock;
auto& ranges = *new std::map<uintptr_t, Range>;  // by their ends; never destroyed, since a mapping may outlive it
struct sigaction earlier_action;
const size_t page_bytes = sysconf(_SC_PAGESIZE);

// At this address, unless it is null.
void* map_zeros(void* address, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
}

// Puts zeros in the place of a mapping's pages, from the one that holds this address to the last.
bool replace_lost_pages(uintptr_t address) {
  const std::lock_guard lock(ranges_lock);
  const auto found = ranges.upper_bound(address);
  if (found == ranges.end() || address < found->second.start) return false;
  *found->second.lost = true;
  const uintptr_t page = address - address % page_bytes;
  return map_zeros(reinterpret_cast<void*>(page), found->first - page) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;  // and was not sent by a process
  if (is_fault && replace_lost_pages(reinterpret_cast<uintptr_t>(info->si_addr))) return;
  sigaction(signal, &earlier_action, nullptr);
  if (!is_fault) raise(signal);  // a fault happens again by itself
}

// Reading a lost page raises SIGBUS.
void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &earlier_action);
}

}  // namespace

std::shared_ptr<std::byte> reserve(size_t bytes, bool huge_pages) {
  const size_t alignment = huge_pages ? 2 << 20 : page_bytes, length = bytes + alignment;
  void* mapping = map_zeros(nullptr, length);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  if (huge_pages) madvise(mapping, length, MADV_HUGEPAGE);
#endif
  std::byte* aligned = static_cast<std::byte*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % alignment;
  return {aligned, [mapping, length](std::byte*) { munmap(mapping, length); }};
}

void commit(std::byte*, size_t) {}

void decommit(std::byte* start, size_t bytes) {
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % page_bytes;
  if (bytes < skipped + page_bytes) return;
  const size_t length = (bytes - skipped) / page_bytes * page_bytes;
#if defined(__APPLE__)
  map_zeros(start + skipped, length);  // its MADV_DONTNEED frees nothing
#else
  madvise(start + skipped, length, MADV_DONTNEED);
#endif
}

std::shared_ptr<std::byte> MappedFile::map(size_t offset, size_t bytes, bool is_writable) const {
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  const size_t skipped = offset % page_bytes, length = skipped + bytes;
  void* mapping = mmap(nullptr, length, PROT_READ | (is_writable ? PROT_WRITE : 0), MAP_PRIVATE | MAP_NORESERVE,
                       int(file_), off_t(offset - skipped));
  if (mapping == MAP_FAILED) {
    if (errno == ENOMEM) throw std::bad_alloc();
    throw std::system_error(errno, std::generic_category());
  }
  const auto start = reinterpret_cast<uintptr_t>(mapping);
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(mapping) + skipped, [=, lost = lost_](std::byte*) {
    {
      const std::lock_guard lock(ranges_lock);
      ranges.erase(start + length);
    }
    munmap(mapping, length);
  });
  const std::lock_guard lock(ranges_lock);
  ranges[start + length] = {start, lost_.get()};
  return memory;
}

long process_id() { return getpid(); }

void at_fork(void (*before)(), void (*after)()) { pthread_atfork(before, after, after); }

void prefer_fast_cores() {
#if defined(__APPLE__)
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
}

ArmFeatures arm_features() {
#if defined(__aarch64__) && defined(__APPLE__)
  return {true, false};  // every core of Apple's has the dot product, and the M1 lacks i8mm
#elif defined(__aarch64__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, (getauxval(AT_HWCAP2) & kI8mm) != 0};
#else
  return {};
#endif
}

}  // namespace forerun::sys
