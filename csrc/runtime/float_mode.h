#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace forerun {

// While it lives, this thread rounds to nearest and keeps subnormals. Another library may have told it to flush them,
// and bits would then depend on the thread.
class DefaultFloatMode {
 public:
#if defined(__x86_64__)
  // The register is set directly, since MinGW's fesetenv leaves flushing on.
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#else
  DefaultFloatMode() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
#endif
};

}  // namespace forerun
