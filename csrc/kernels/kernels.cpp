// Compiled once for each instruction set, with FORERUN_ISA naming it.
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampling.h"

#define FORERUN_QUOTE_(name) #name
#define FORERUN_QUOTE(name) FORERUN_QUOTE_(name)

namespace forerun::FORERUN_ISA {

static_assert(kTileRows <= kMaxQueries && kPageSlots % kPair == 0 && kValueAlign % kPair == 0);

extern const Kernels kernels = {
    FORERUN_QUOTE(FORERUN_ISA), kTileRows,
    strip_outputs, strip_bytes, staged_row_bytes, quantise_output, pack_output, pack_codes, unpack_output, stage_row,
    multiply_strip,
    store_slot, attend,
    rms_norm, layer_norm, rotate_head, gate, add_scaled, soft_cap,
    peak, exponentials, cutoff, drop_below, add_noise, top,
};

}  // namespace forerun::FORERUN_ISA
