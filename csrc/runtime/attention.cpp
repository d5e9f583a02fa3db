// The operators that write and read the KV cache.
#include "program.h"

namespace forerun {
namespace {

constexpr size_t kLeastSlicedWork = 128 << 10;  // of a block, to be worth more loops
constexpr size_t kMostPartialBytes = 32 << 20;  // of the slices of a context

// The queries of one attention operator. Those of a KV head are numbered row * group + member.
struct Queries {
  const Batch& batch;
  const KVStore& store;
  int layer;
  AttentionParams params;
  const MaskRow* mask_rows;
  bool on_outputs;
  const Buffer &x, &out;
  const std::optional<Buffer>& sinks;

  int group() const { return out.width / (store.heads * store.dim); }
  int64_t count_of(const Span& span) const { return int64_t(on_outputs ? span.outputs : span.tokens.size()) * group(); }
  size_t longest() const { return params.window ? std::min(batch.max_length, params.window) : batch.max_length; }

  Query at(int head, int64_t number) const {
    const int row = int(number / group()), query_head = head * group() + int(number % group());
    return {&mask_rows[on_outputs ? batch.outputs[row] : row], x.row(row) + query_head * store.dim,
            out.row(row) + query_head * store.dim, sinks ? sinks->data + query_head : nullptr};
  }
};

// Each span's queries are cut into blocks of nearly equal size, alike for every head.
class Blocks {
 public:
  Blocks(const Queries& queries, int most) : queries_(queries), starts_{0} {
    for (const Span& span : queries.batch.spans) {
      const int64_t first = starts_.back(), count = queries.count_of(span), blocks = (count + most - 1) / most;
      for (int64_t block = 1; block <= blocks; ++block) starts_.push_back(first + count * block / blocks);
      if (blocks) largest = std::max(largest, int((count + blocks - 1) / blocks));
    }
    require((starts_.size() - 1) * queries.store.heads <= size_t(INT32_MAX), "attention: the batch is too large");
    count = int(starts_.size() - 1) * queries.store.heads;
  }

  // Calls body(block). A head's blocks are consecutive, and the next head's keys follow in memory.
  template <class Body> void with(int index, const Body& body) const {
    const int each = int(starts_.size()) - 1, head = index / each, block = index % each;
    const int size = int(starts_[block + 1] - starts_[block]);
    Query own[kMostBlockTiles * kMaxQueries];
    for (int q = 0; q < size; ++q) own[q] = queries_.at(head, starts_[block] + q);
    body(QueryBlock{queries_.store.head(queries_.layer, head), queries_.params, own, size});
  }

  // Each tile reads a key and a value, which are counted in 16 bits.
  size_t work(int tile_queries) const {
    return size_t(count) * ((largest + tile_queries - 1) / tile_queries) * queries_.longest() * queries_.store.dim * 4;
  }
  bool are_too_few_for(int threads) const { return count < 2 * threads && count % threads != 0; }

  int count = 0, largest = 0;

 private:
  const Queries& queries_;
  std::vector<int64_t> starts_;
};

void attend_in_float32(Device& device, const Queries& queries) {
  const AttentionKernels& kernels = device.kernels.attention;
  ThreadPool& pool = device.pool;
  const Blocks tiles(queries, kernels.tile_queries);
  const int count = tiles.count, dim = queries.store.dim;
  const size_t work = tiles.work(kernels.tile_queries);
  // With too few tiles for the threads, each phase is a loop of its own, and the scores wait in between.
  const bool is_sliced = tiles.are_too_few_for(pool.threads_for(work)) && work >= count * kLeastSlicedWork;
  // Not a power of two, so that the queries' scores fall in different cache sets.
  const size_t stride = (queries.batch.max_length + kPageSlots - 1) / kPageSlots * kPageSlots + 16;
  const size_t for_scores = kernels.tile_queries * stride, for_sums = kernels.tile_queries * size_t(padded_dim(dim));
  float* sums =
      device.scratch.reserve<float>(for_sums * pool.threads() + for_scores * (is_sliced ? count : pool.threads()));
  float* scores = sums + for_sums * pool.threads();
  if (!is_sliced)
    return pool.parallel_for(count, work, [&](int index, int thread) {
      tiles.with(index, [&](const QueryBlock& tile) {
        for (const auto phase : kernels.float32.phases)
          phase(tile, scores + thread * for_scores, stride, 0, 1, sums + thread * for_sums);
      });
    });
  const int most_slices[] = {int(queries.longest() / kPageSlots) + 1, tiles.largest,
                             (dim + kernels.tile_width - 1) / kernels.tile_width};
  const size_t shares[] = {work / 2, work / 8, work / 2};
  for (int phase = 0; phase < 3; ++phase) {
    const int slices = std::min(most_slices[phase], ThreadPool::slices_for(count, pool.threads_for(shares[phase])));
    pool.parallel_for(count * slices, shares[phase], [&](int task, int thread) {
      tiles.with(task / slices, [&](const QueryBlock& tile) {
        kernels.float32.phases[phase](tile, scores + task / slices * for_scores, stride, task % slices, slices,
                                      sums + thread * for_sums);
      });
    });
  }
}

// A large block reads the cache once for many queries. If that leaves threads idle, they share each block's context,
// and if the context is too short for that, the blocks shrink.
void attend_in_integers(Device& device, const Queries& queries) {
  const AttentionKernels& all = device.kernels.attention;
  const IntegerAttention& kernels = queries.store.format == KVFormat::int8 ? all.int8 : all.int16;
  ThreadPool& pool = device.pool;
  const int dim = queries.store.dim;
  int nodes = 0, rows = 0;
  for (const Span& span : queries.batch.spans) {
    nodes = std::max(nodes, int(span.parents.size()));
    rows = std::max(rows, int(std::max(span.tokens.size(), span.parents.size())));
  }
  const size_t seen = std::min<size_t>(queries.longest() + rows, queries.batch.max_length);
  const int chunks = int((seen + kChunkPositions - 1) / kChunkPositions) + (queries.params.window > 0);

  for (int tiles = kMostBlockTiles;; tiles /= 2) {
    const Blocks blocks(queries, tiles * all.tile_queries);
    const size_t work = blocks.work(all.tile_queries);
    const int threads = pool.threads_for(work);
    const int slices = std::min(chunks, ThreadPool::slices_for(std::max(blocks.count, 1), threads));
    const size_t for_partials = size_t(chunks) * blocks.largest * (padded_dim(dim) + IntegerAttention::kPartialHeader);
    const bool is_sliced = blocks.are_too_few_for(threads) && (tiles == 1 || blocks.count * slices >= 2 * threads) &&
                           slices > 1 && work >= blocks.count * kLeastSlicedWork &&
                           (tiles == 1 || blocks.count * for_partials * sizeof(float) <= kMostPartialBytes);
    if (blocks.are_too_few_for(threads) && !is_sliced && tiles > 1) continue;

    const size_t for_thread = (kernels.scratch_bytes(dim, blocks.largest, nodes) + 127) / 128 * 128;
    const size_t for_threads = for_thread * pool.threads();
    std::byte* scratch =
        device.scratch.reserve<std::byte>(for_threads + (is_sliced ? blocks.count * for_partials * sizeof(float) : 0));
    if (!is_sliced)
      return pool.parallel_for(blocks.count, work, [&](int index, int thread) {
        blocks.with(index,
                    [&](const QueryBlock& block) { kernels.attend(block, nodes, scratch + thread * for_thread); });
      });
    float* partials = reinterpret_cast<float*>(scratch + for_threads);
    pool.parallel_for(blocks.count * slices, work, [&](int task, int thread) {
      blocks.with(task / slices, [&](const QueryBlock& block) {
        kernels.attend_slice(block, nodes, task % slices, slices, partials + task / slices * for_partials,
                             scratch + thread * for_thread);
      });
    });
    return pool.parallel_for(blocks.count, [&](int index, int thread) {
      blocks.with(index, [&](const QueryBlock& block) {
        kernels.merge_slices(block, partials + index * for_partials, scratch + thread * for_thread);
      });
    });
  }
}

// The pages of a span's slots from `first` on.
void commit_pages(KVStore& store, const Span& span, int first) {
  for (int page = std::max(first, 0) / kPageSlots; page * kPageSlots < span.end(); ++page)
    store.commit(span.pages[page]);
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
    for (const Span& span : batch.spans) commit_pages(*store, span, span.start);
    // A key is stored across its page, so each of its numbers costs a cache line.
    device_->pool.parallel_for(heads, size_t(rows) * heads * dim * 64, [&](int head, int) {
      for (int row = 0; row < rows; ++row) {
        const MaskRow& mask = batch.mask_rows[row];
        const float* key = x.row(row) + x.width - (2 * heads - head) * dim;
        device_->kernels.attention.store_kv(store->head(layer, head), mask.page_table[mask.slot / kPageSlots],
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
    for (const Span& span : batch.spans)
      commit_pages(*store, span, params.window ? std::min(span.start, span.trunk()) + 1 - params.window : 0);
    const std::vector<MaskRow> wider = causal ? batch.rows_with_images(params.window > 0) : batch.non_causal_rows();
    const MaskRow* mask_rows = wider.empty() ? batch.mask_rows.data() : wider.data();
    const Queries queries{batch, *store, layer, params, mask_rows, on_outputs, qkv, out, sinks};
    if (store->format == KVFormat::float32) attend_in_float32(*device_, queries);
    else attend_in_integers(*device_, queries);
  });
}

}  // namespace forerun
