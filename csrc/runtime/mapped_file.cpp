#include "mapped_file.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <map>
#include <mutex>
#include <new>
#include <system_error>

namespace forerun {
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

// Puts zeros in the place of a mapping's pages, from the one that holds this address to the last.
bool replace_lost_pages(uintptr_t address) {
  const std::lock_guard lock(ranges_lock);
  const auto found = ranges.upper_bound(address);
  if (found == ranges.end() || address < found->second.start) return false;
  *found->second.lost = true;
  const uintptr_t page = address - address % page_bytes;
  return mmap(reinterpret_cast<void*>(page), found->first - page, PROT_READ | PROT_WRITE,
              MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;  // and was not sent by a process
  if (is_fault && replace_lost_pages(reinterpret_cast<uintptr_t>(info->si_addr))) return;
  sigaction(signal, &earlier_action, nullptr);
  if (!is_fault) raise(signal);  // a fault happens again by itself
}

void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &earlier_action);
}

}  // namespace

std::shared_ptr<std::byte> MappedFile::map(size_t offset, size_t bytes) const {
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  const size_t skipped = offset % page_bytes, length = skipped + bytes;
  void* mapping =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, off_t(offset - skipped));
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

}  // namespace forerun
