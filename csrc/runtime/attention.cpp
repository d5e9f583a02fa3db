// The operators that write and read the KV cache.
#include "program.h"

namespace forerun {

void Program::use_cache(const KVStore& store, int layer) {
  require(store.device == device_, "the cache belongs to another device");
  require(layer >= 0 && layer < store.layers, "attention: the cache has no such layer");
  pages_ = std::min(pages_, store.pages);
}

void Program::cache_kv(Buffer x, std::shared_ptr<KVStore> store, int layer) {
  use_cache(*store, layer);
  require(!selected_, "attention needs every row of the batch");
  require(x.width >= 2LL * store->heads * store->dim, "attention: the buffers do not fit the cache");
  record({&x}, [this, x, store, layer](const Batch& batch, int rows) {
    const int dim = store->dim, heads = store->heads;
    device_->pool.parallel_for(heads, [&](int head, int) {
      for (int row = 0; row < rows; ++row) {
        const MaskRow& mask = batch.mask_rows[row];
        const float* key = x.row(row) + x.width - (2 * heads - head) * dim;
        device_->kernels.store_kv(store->head(layer, head), mask.page_table[mask.slot / kPageSlots],
                                  mask.slot % kPageSlots, key, key + heads * dim);
      }
    });
  });
}

void Program::attention(Buffer qkv, std::shared_ptr<KVStore> store, int layer, AttentionParams params, bool causal,
                        std::optional<Buffer> sinks, Buffer out) {
  const long long kv_width = 1LL * store->heads * store->dim;
  require(out.width % kv_width == 0 && (qkv.width == out.width || qkv.width == out.width + 2 * kv_width),
          "attention: the buffers do not fit the cache");
  require(params.scale > 0, "attention: the scale must be positive");
  require(params.window >= 0 && params.soft_cap >= 0, "attention: the window or the cap is negative");
  require(!sinks || sinks->width == out.width / store->dim, "attention: each head of queries needs one sink");
  use_cache(*store, layer);
  if (qkv.width > out.width) cache_kv(qkv, store, layer);
  record({&qkv, &out}, [=, on_outputs = selected_](const Batch& batch, int) {
    const Kernels& kernels = device_->kernels;
    const int dim = store->dim, heads = store->heads, group = out.width / (heads * dim);
    const std::vector<MaskRow> whole_spans = causal ? std::vector<MaskRow>() : batch.non_causal_rows();
    const MaskRow* mask_rows = causal ? batch.mask_rows.data() : whole_spans.data();

    // A KV head's queries are numbered row * group + member, and cut into tiles within each span.
    std::vector<int64_t> tile_starts{0};
    for (const Span& span : batch.spans) {
      const int64_t first = tile_starts.back(), count = int64_t(on_outputs ? span.outputs : span.tokens.size()) * group;
      const int64_t tiles = (count + kernels.tile_rows - 1) / kernels.tile_rows;
      for (int64_t tile = 1; tile <= tiles; ++tile) tile_starts.push_back(first + count * tile / tiles);
    }
    require((tile_starts.size() - 1) * heads <= size_t(INT32_MAX), "attention: the batch is too large");
    const int tiles = int(tile_starts.size()) - 1;
    // Not a power of two, so that the queries' scores fall in different cache sets.
    const size_t score_stride = (batch.max_length + kPageSlots - 1) / kPageSlots * kPageSlots + 16;
    const size_t per_thread = kernels.tile_rows * (score_stride + (dim + kValueAlign - 1) / kValueAlign * kValueAlign);
    float* scratch = device_->scratch.reserve<float>(per_thread * device_->pool.threads());
    device_->pool.parallel_for(heads * tiles, [&](int index, int thread) {
      const int head = index / tiles, tile = index % tiles;
      QueryTile queries{store->head(layer, head),
                        int(tile_starts[tile + 1] - tile_starts[tile]),
                        params,
                        {},
                        {},
                        {},
                        {},
                        scratch + thread * per_thread,
                        score_stride};
      for (int q = 0; q < queries.count; ++q) {
        const int row = int((tile_starts[tile] + q) / group);
        const int query_head = head * group + int((tile_starts[tile] + q) % group);
        queries.mask_rows[q] = &mask_rows[on_outputs ? batch.outputs[row] : row];
        queries.query[q] = qkv.row(row) + query_head * dim;
        queries.out[q] = out.row(row) + query_head * dim;
        queries.sink[q] = sinks ? sinks->data + query_head : nullptr;
      }
      kernels.attend(queries);
    });
  });
}

}  // namespace forerun
