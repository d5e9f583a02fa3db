// Who made the processor. This chooses only between loops that give the same bits.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace forerun::FORERUN_ISA {

enum class Vendor { intel, amd, other };

inline Vendor vendor() {
#if defined(__x86_64__)
  static const Vendor own = [] {  // not every compiler's runtime has __builtin_cpu_is
    unsigned name = 0, unused;
    __get_cpuid(0, &unused, &name, &unused, &unused);
    return name == signature_INTEL_ebx ? Vendor::intel : name == signature_AMD_ebx ? Vendor::amd : Vendor::other;
  }();
  return own;
#else
  return Vendor::other;
#endif
}

}  // namespace forerun::FORERUN_ISA
