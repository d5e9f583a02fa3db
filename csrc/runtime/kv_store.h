#pragma once

#include <cstring>

#include "device.h"
#include "require.h"

namespace forerun {

// The pool of cached keys and values: [page, layer, head], each a `HeadCache` block.
// A page holds all layers, so memory is taken page by page as the pool is used.
class KVStore {
 public:
  KVStore(std::shared_ptr<Device> owner, Format format, int pages, int layers, int heads, int dim)
      : device(std::move(owner)), pages(pages), layers(layers), heads(heads), dim(dim), format_(format) {
    page_bytes_ = page_bytes(format, layers, heads, dim);
    size_ = element_bytes(format), value_bytes_ = padded(dim) * size_, head_bytes_ = head_bytes(format, dim);
    require(is_dimension(pages), "the cache's sizes are out of range");
    require(page_bytes_ <= (size_t(1) << 46) / pages, "the cache is too large");
    memory_ = map_memory(pages * page_bytes_);
  }

  static size_t page_bytes(Format format, int layers, int heads, int dim) {
    require(format == Format::float16 || format == Format::float32, "the cache holds float16 or float32");
    require(is_dimension(layers) && is_dimension(heads) && is_dimension(1LL * layers * heads) && dim > 0 && dim <= 4096,
            "the cache's sizes are out of range");
    // An odd count of blocks, or one head's pages would compete for the same sets of the processor's cache.
    return (size_t(layers) * heads | 1) * head_bytes(format, dim);
  }

  HeadCache head(int layer, int head) const {
    return {memory_.get() + (size_t(layer) * heads + head) * head_bytes_, page_bytes_, format_, dim};
  }

  std::pair<std::byte*, size_t> page(int number) const {
    require(number >= 0 && number < pages, "a page is outside the cache");
    return {memory_.get() + number * page_bytes_, size_t(layers) * heads * head_bytes_};
  }

  // Copies slot sources[i] to targets[i], in that order, in every layer. Slots count across the pool.
  void move(const std::vector<int>& sources, const std::vector<int>& targets) {
    require(sources.size() == targets.size(), "sources and targets differ in length");
    for (const auto* slots : {&sources, &targets})
      for (int slot : *slots) require(slot >= 0 && slot / kPageSlots < pages, "a slot is outside the cache");
    const DeviceLock lock(*device);
    device->pool.parallel_for(layers * heads, [&](int block, int) {
      std::byte* data = memory_.get() + block * head_bytes_;
      for (size_t i = 0; i < sources.size(); ++i) {
        if (size_ == 2) move_slot<2>(data, sources[i], targets[i]);
        else move_slot<4>(data, sources[i], targets[i]);
      }
    });
  }

  // Frees their memory until they are next written.
  void discard(const std::vector<int>& numbers) {
    for (int page : numbers) require(page >= 0 && page < pages, "a page is outside the cache");
    const DeviceLock lock(*device);
    for (int page : numbers) discard_memory(memory_.get() + page * page_bytes_, page_bytes_);
  }

  const std::shared_ptr<Device> device;
  const int pages, layers, heads, dim;

 private:
  static size_t padded(int dim) { return (dim + kValueAlign - 1) / kValueAlign * kValueAlign; }
  static size_t head_bytes(Format format, int dim) { return kPageSlots * (dim + padded(dim)) * element_bytes(format); }

  template <size_t kSize> void move_slot(std::byte* data, int source, int target) const {
    const std::byte* from = data + source / kPageSlots * page_bytes_;
    std::byte* to = data + target / kPageSlots * page_bytes_;
    source %= kPageSlots, target %= kPageSlots;
    for (int d = 0; d < dim; ++d, from += kPageSlots * kSize, to += kPageSlots * kSize)
      std::memmove(to + target * kSize, from + source * kSize, kSize);
    std::memmove(to + target * value_bytes_, from + source * value_bytes_, value_bytes_);
  }

  Format format_;
  size_t size_, value_bytes_, head_bytes_, page_bytes_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace forerun
