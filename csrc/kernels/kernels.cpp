// Compiled once for each instruction set, with FORERUN_ISA naming it.
#include "delta_rule.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampling.h"

#define FORERUN_QUOTE_(name) #name
#define FORERUN_QUOTE(name) FORERUN_QUOTE_(name)

namespace forerun::FORERUN_ISA {

extern const AttentionKernels attention;

// clang-format off
extern const Kernels kernels = {
    FORERUN_QUOTE(FORERUN_ISA), kTileWidth,
    attention,
    matmul_kernels<>,
    delta_gates, delta_read, delta_write,
    rms_norm, layer_norm, rope_head, gated_activation, add_scaled, scale, multiply, add_product, add_weighted,
    clamp, soft_cap,
    row_max, exp_and_sum, find_threshold, mask_below, add_gumbel_noise, top_k,
};
// clang-format on

}  // namespace forerun::FORERUN_ISA
