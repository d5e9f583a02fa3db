// AVX2's tall bfloat16 tiles need nearly all 16 registers, and compilers spill some. So they are in assembly.
// They make the same sums as matmul_float_tile, in the same order.
#pragma once

#include "packing.h"

namespace forerun::FORERUN_ISA {

#if defined(FORERUN_AVX2)

template <Format format, int kPanels> constexpr bool kIsAsmTile = format == Format::bfloat16 && kPanels == 1;

// clang-format off
#define FORERUN_ROW(row, low, high) \
  ".if " #row " < %c[rows]\n vbroadcastss 4*\\k+64*" #row "(%[x]), %%ymm15\n" \
  "vfmadd231ps %%ymm13, %%ymm15, %" #low "\n vfmadd231ps %%ymm14, %%ymm15, %" #high "\n .endif\n"
// clang-format on

// Four inputs, into the first kRows of sums[kTileRows][2].
// A shift competes with the multipliers. In the second half of a cache line, a load from 2 bytes earlier replaces it.
template <int kRows> FORERUN_INLINE void accumulate_asm(Vec (*sums)[2], const std::byte* weights, const float* x) {
  static_assert(kBlock == 16 && kTileRows == 6);
  // clang-format off
  asm volatile(
      ".irp k,0,1,2,3\n"
      ".if \\k & 1\n"
      "vandps 32*\\k-2(%[weights]), %[mask], %%ymm13\n vandps 32*\\k(%[weights]), %[mask], %%ymm14\n"
      ".else\n"
      "vmovups 32*\\k(%[weights]), %%ymm14\n vpslld $16, %%ymm14, %%ymm13\n vandps %%ymm14, %[mask], %%ymm14\n"
      ".endif\n"
      FORERUN_ROW(0, 0, 1) FORERUN_ROW(1, 2, 3) FORERUN_ROW(2, 4, 5)
      FORERUN_ROW(3, 6, 7) FORERUN_ROW(4, 8, 9) FORERUN_ROW(5, 10, 11)
      ".endr"
      : "+x"(sums[0][0]), "+x"(sums[0][1]), "+x"(sums[1][0]), "+x"(sums[1][1]),
        "+x"(sums[2][0]), "+x"(sums[2][1]), "+x"(sums[3][0]), "+x"(sums[3][1]),
        "+x"(sums[4][0]), "+x"(sums[4][1]), "+x"(sums[5][0]), "+x"(sums[5][1])
      : [weights] "r"(weights), [x] "r"(x), [mask] "x"(VecU32{} + 0xffff0000u), [rows] "i"(kRows)
      : "xmm13", "xmm14", "xmm15", "memory");
  // clang-format on
}

#undef FORERUN_ROW

#else

template <Format format, int kPanels> constexpr bool kIsAsmTile = false;
template <int kRows> void accumulate_asm(Vec (*sums)[2], const std::byte* weights, const float* x);

#endif

}  // namespace forerun::FORERUN_ISA
