#include "device.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <set>

#include "require.h"

namespace forerun {

namespace avx512 { extern const Kernels kernels; }
namespace avx512_bw { extern const Kernels kernels; }
namespace avx_vnni { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon_i8mm { extern const Kernels kernels; }
namespace neon_dot { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace portable { extern const Kernels kernels; }

namespace {

#if defined(__x86_64__)
// With some compilers __builtin_cpu_supports finds nothing, so the processor is asked.
struct X86Features {
  X86Features() {
    unsigned basic = 0, extended = 0, more = 0, latest = 0, saved = 0, unused;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &extended, &more, &unused);
    __get_cpuid_count(7, 1, &latest, &unused, &unused, &unused);
    if (basic & bit_OSXSAVE) asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));  // the registers that the system keeps
    const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    avx2 = all(saved, 0x06) && all(basic, bit_FMA | bit_F16C) && all(extended, bit_AVX2);
    avx512 = avx2 && all(saved, 0xe0) && all(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    avx512_vnni = avx512 && all(more, 1 << 11);
    avx_vnni = avx2 && all(latest, 1 << 4);
  }

  bool avx2, avx_vnni, avx512, avx512_vnni;
};
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  [[maybe_unused]] const X86Features has;
#if defined(FORERUN_HAS_AVX512)
  if (has.avx512_vnni) usable.push_back(&avx512::kernels);
#endif
#if defined(FORERUN_HAS_AVX512_BW)
  if (has.avx512) usable.push_back(&avx512_bw::kernels);
#endif
#if defined(FORERUN_HAS_AVX_VNNI)
  if (has.avx_vnni) usable.push_back(&avx_vnni::kernels);
#endif
#if defined(FORERUN_HAS_AVX2)
  if (has.avx2) usable.push_back(&avx2::kernels);
#endif
#elif defined(__aarch64__)
  [[maybe_unused]] const sys::ArmFeatures has = sys::arm_features();
#if defined(FORERUN_HAS_NEON_I8MM)
  if (has.i8mm) usable.push_back(&neon_i8mm::kernels);
#endif
#if defined(FORERUN_HAS_NEON_DOT)
  if (has.dot_product) usable.push_back(&neon_dot::kernels);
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
  Devices() { sys::at_fork(lock_all, unlock_all); }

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
