#include "device.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <pthread.h>

#include <set>

#include "require.h"

namespace forerun {

namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace avx512_bw { extern const Kernels kernels; }
namespace avx_vnni { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon_i8mm { extern const Kernels kernels; }
namespace neon_dot { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  [[maybe_unused]] const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  [[maybe_unused]] const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
#if defined(FORERUN_HAS_AVX512)
  if (has_vnni) usable.push_back(&avx512::kernels);
#endif
#if defined(FORERUN_HAS_AVX512_BF16)
  if (has_vnni && features & 1 << 5) usable.push_back(&avx512_bf16::kernels);  // never first, since it rounds more
#endif
#if defined(FORERUN_HAS_AVX512_BW)
  if (has_avx512) usable.push_back(&avx512_bw::kernels);
#endif
#if defined(FORERUN_HAS_AVX_VNNI)
  if (has_avx2 && features & 1 << 4) usable.push_back(&avx_vnni::kernels);
#endif
#if defined(FORERUN_HAS_AVX2)
  if (has_avx2) usable.push_back(&avx2::kernels);
#endif
#elif defined(__aarch64__)
#if defined(__APPLE__) && defined(FORERUN_HAS_NEON_DOT)
  usable.push_back(&neon_dot::kernels);
#elif defined(__linux__)
#if defined(FORERUN_HAS_NEON_I8MM)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  if (getauxval(AT_HWCAP2) & kI8mm) usable.push_back(&neon_i8mm::kernels);
#endif
#if defined(FORERUN_HAS_NEON_DOT)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_dot::kernels);
#endif
#endif
#if defined(FORERUN_HAS_NEON)
  usable.push_back(&neon::kernels);
#endif
#endif
  usable.push_back(&portable::kernels);
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor does not run the instruction set " + name);
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
  return threads;
}

// A fork takes every device's lock first. The child would otherwise inherit a lock that no thread will release.
struct Devices {
  Devices() { pthread_atfork(lock_all, unlock_all, unlock_all); }

  static Devices& get() {
    static Devices& devices = *new Devices;  // never destroyed, since a device may outlive the statics
    return devices;
  }
  static void lock_all() {
    get().mutex.lock();
    for (Device* device : get().all) device->mutex.lock();
  }
  static void unlock_all() {
    for (Device* device : get().all) device->mutex.unlock();
    get().mutex.unlock();
  }

  std::mutex mutex;
  std::set<Device*> all;
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

size_t packed_block_bytes(Format format) {
  const MatmulKernels& kernels = portable::kernels.matmul(format);
  return kernels.strip_bytes(layout_of(format).block) / kernels.strip_outputs;
}

Device::Device(const std::string& instruction_set, int threads)
    : kernels(kernels_named(instruction_set)), pool(checked_threads(threads)) {
  const std::lock_guard lock(Devices::get().mutex);
  Devices::get().all.insert(this);
}

Device::~Device() {
  const std::lock_guard lock(Devices::get().mutex);
  Devices::get().all.erase(this);
}

}  // namespace forerun
