#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <new>
#include <system_error>

#include "system.h"

namespace forerun::sys {
namespace {

const SYSTEM_INFO& info() {
  static const SYSTEM_INFO known = [] {
    SYSTEM_INFO found;
    GetSystemInfo(&found);
    return found;
  }();
  return known;
}

[[noreturn]] void throw_error(DWORD error) {
  if (error == ERROR_NOT_ENOUGH_MEMORY || error == ERROR_COMMITMENT_LIMIT) throw std::bad_alloc();
  throw std::system_error(int(error), std::system_category());
}

}  // namespace

// Large pages need a privilege that users lack.
std::shared_ptr<std::byte> reserve(size_t bytes, bool) {
  void* start = VirtualAlloc(nullptr, bytes + 1, MEM_RESERVE, PAGE_READWRITE);
  if (!start) throw std::bad_alloc();
  return {static_cast<std::byte*>(start), [](std::byte* memory) { VirtualFree(memory, 0, MEM_RELEASE); }};
}

void commit(std::byte* start, size_t bytes) {
  if (bytes && !VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE)) throw std::bad_alloc();
}

void decommit(std::byte* start, size_t bytes) {
  const size_t page = info().dwPageSize, skipped = -reinterpret_cast<uintptr_t>(start) % page;
  if (bytes >= skipped + page) VirtualFree(start + skipped, (bytes - skipped) / page * page, MEM_DECOMMIT);
}

std::shared_ptr<std::byte> MappedFile::map(size_t offset, size_t bytes, bool is_writable) const {
  const HANDLE section = CreateFileMappingW(reinterpret_cast<HANDLE>(file_), nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (!section) throw_error(GetLastError());
  const size_t skipped = offset % info().dwAllocationGranularity, first = offset - skipped;
  void* view = MapViewOfFile(section, is_writable ? FILE_MAP_COPY : FILE_MAP_READ, DWORD(first >> 32), DWORD(first),
                             skipped + bytes);
  const DWORD error = GetLastError();
  CloseHandle(section);  // the view holds it
  if (!view) throw_error(error);
  return {static_cast<std::byte*>(view) + skipped, [view](std::byte*) { UnmapViewOfFile(view); }};
}

long process_id() { return long(GetCurrentProcessId()); }

void at_fork(void (*)(), void (*)()) {}

// Windows 11 otherwise throttles a process whose window is not in front, as a server's never is.
void prefer_fast_cores() {
  THREAD_POWER_THROTTLING_STATE unthrottled{THREAD_POWER_THROTTLING_CURRENT_VERSION,
                                            THREAD_POWER_THROTTLING_EXECUTION_SPEED, 0};
  SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, &unthrottled, sizeof unthrottled);
}

ArmFeatures arm_features() { return {}; }

}  // namespace forerun::sys
