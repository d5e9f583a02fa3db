// The operators that write and read the KV cache.
#include "program.h"

namespace forerun {
namespace {

constexpr size_t kLeastSlicedWork = 128 << 10;  // of a tile, to be worth two more loops

// Runs `count` tiles of queries, each of which sees up to `length` slots. tile_of(index, scores) describes one.
template <class TileOf>
void attend(Device& device, int count, int dim, size_t length, size_t score_stride, const TileOf& tile_of) {
  const Kernels& kernels = device.kernels;
  ThreadPool& pool = device.pool;
  const size_t work = count * length * dim * 4;  // a key and a value, in 16 bits
  const int threads = pool.threads_for(work);
  // With too few tiles for the threads, each phase is a loop of its own, and the scores wait in between.
  const bool is_sliced = count < 2 * threads && count % threads != 0 && work >= count * kLeastSlicedWork;
  const size_t for_scores = kernels.tile_rows * score_stride;
  const size_t for_sums = kernels.tile_rows * size_t((dim + kValueAlign - 1) / kValueAlign * kValueAlign);
  float* sums =
      device.scratch.reserve<float>(for_sums * pool.threads() + for_scores * (is_sliced ? count : pool.threads()));
  float* scores = sums + for_sums * pool.threads();
  if (!is_sliced)
    return pool.parallel_for(count, work, [&](int index, int thread) {
      const QueryTile queries = tile_of(index, scores + thread * for_scores);
      for (const auto phase : kernels.attend) phase(queries, 0, 1, sums + thread * for_sums);
    });
  const int most_slices[] = {int(length / kPageSlots) + 1, tile_of(0, nullptr).count,
                             (dim + kernels.tile_width - 1) / kernels.tile_width};
  const size_t shares[] = {work / 2, work / 8, work / 2};
  for (int phase = 0; phase < 3; ++phase) {
    const int slices = std::min(most_slices[phase], ThreadPool::slices_for(count, pool.threads_for(shares[phase])));
    pool.parallel_for(count * slices, shares[phase], [&](int task, int thread) {
      kernels.attend[phase](tile_of(task / slices, scores + task / slices * for_scores), task % slices, slices,
                            sums + thread * for_sums);
    });
  }
}

}  // namespace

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
    // A key is stored across its page, so each of its numbers costs a cache line.
    device_->pool.parallel_for(heads, size_t(rows) * heads * dim * 64, [&](int head, int) {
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
    const auto tile_of = [&](int index, float* scores) {
      const int head = index / tiles, tile = index % tiles;
      QueryTile queries{store->head(layer, head),
                        int(tile_starts[tile + 1] - tile_starts[tile]),
                        params,
                        {},
                        {},
                        {},
                        {},
                        scores,
                        score_stride};
      for (int q = 0; q < queries.count; ++q) {
        const int row = int((tile_starts[tile] + q) / group);
        const int query_head = head * group + int((tile_starts[tile] + q) % group);
        queries.mask_rows[q] = &mask_rows[on_outputs ? batch.outputs[row] : row];
        queries.query[q] = qkv.row(row) + query_head * dim;
        queries.out[q] = out.row(row) + query_head * dim;
        queries.sink[q] = sinks ? sinks->data + query_head : nullptr;
      }
      return queries;
    };
    const size_t length = params.window ? std::min(batch.max_length, params.window) : batch.max_length;
    attend(*device_, heads * tiles, dim, length, score_stride, tile_of);
  });
}

}  // namespace forerun
