// Compiled once for each instruction set, with FORERUN_ISA naming it.
#include "float32.h"
#include "integer.h"

namespace forerun::FORERUN_ISA {
namespace {

static_assert(kTileRows <= kMaxQueries && kPageSlots % kTileWidth == 0 && kDimBlock % kTileWidth == 0);

void store_kv(const KVHead& cache, int page, int offset, const float* key, const float* value) {
  switch (cache.format) {
    case KVFormat::float32:
      return store_floats(cache, page, offset, key, value);
    case KVFormat::int16:
      return store_integers<KVFormat::int16>(cache, page, offset, key, value);
    case KVFormat::int8:
      return store_integers<KVFormat::int8>(cache, page, offset, key, value);
  }
}

template <KVFormat format, class Block = BlockAttention<format>>
constexpr IntegerAttention kIntegerAttention = {Block::scratch_bytes, Block::attend, Block::attend_slice,
                                                Block::merge_slices};

}  // namespace

extern const AttentionKernels attention = {
    kTileRows,
    kTileWidth,
    store_kv,
    {{attention_scores, attention_softmax, attention_values}},
    kIntegerAttention<KVFormat::int16>,
    kIntegerAttention<KVFormat::int8>,
};

}  // namespace forerun::FORERUN_ISA
