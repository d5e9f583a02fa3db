#pragma once

#include <cmath>
#include <cstring>

#include "device.h"
#include "require.h"

namespace forerun {

// The pool of cached keys and values: [page, layer, head], each with a `HeadLayout`.
// A page holds all layers, so memory is taken page by page as the pool is used.
class KVStore {
 public:
  KVStore(std::shared_ptr<Device> owner, KVFormat format, int pages, int layers, int heads, int dim)
      : device(std::move(owner)),
        format(format),
        pages(pages),
        layers(layers),
        heads(heads),
        dim(dim),
        page_bytes_(page_bytes(format, layers, heads, dim)),
        layout_(format, dim) {
    require(is_dimension(pages), "the cache's sizes are out of range");
    require(page_bytes_ <= (size_t(1) << 46) / pages, "the cache is too large");
    memory_ = sys::reserve(pages * page_bytes_);
    is_committed_.resize(sys::kMustCommit ? pages : 0);
    channel_scales_.assign(size_t(layers) * heads * 2 * padded_dim(dim), 1);
  }

  static size_t page_bytes(KVFormat format, int layers, int heads, int dim) {
    require(is_dimension(layers) && is_dimension(heads) && is_dimension(1LL * layers * heads) && dim > 0 &&
                dim <= kMostHeadDim,
            "the cache's sizes are out of range");
    // In float32, an odd count of blocks, or one head's pages would compete for the same sets of the processor's cache.
    // The integers' scales have that effect already.
    return (size_t(layers) * heads | (format == KVFormat::float32)) * HeadLayout(format, dim).bytes();
  }

  KVHead head(int layer, int head) const {
    const size_t block = size_t(layer) * heads + head;
    return {memory_.get() + block * layout_.bytes(), page_bytes_, format, dim,
            channel_scales_.data() + block * 2 * padded_dim(dim)};
  }

  std::pair<std::byte*, size_t> page(int number) {
    require(number >= 0 && number < pages, "a page is outside the cache");
    if (sys::kMustCommit) {
      const DeviceLock lock(*device);
      commit(number);
    }
    return {memory_.get() + number * page_bytes_, size_t(layers) * heads * layout_.bytes()};
  }

  // Before a page is read or written, with the device locked.
  void commit(int page) {
    if (!sys::kMustCommit || is_committed_[page]) return;
    sys::commit(memory_.get() + page * page_bytes_, page_bytes_);
    is_committed_[page] = true;
  }

  // `scales` is [keys or values, head, dim]. Whatever the layer has cached is void afterwards.
  void scale_channels(int layer, const float* scales, size_t count) {
    require(layer >= 0 && layer < layers && count == size_t(2) * heads * dim, "the scales do not fit the cache");
    int exponent;
    for (size_t i = 0; i < count; ++i) require(std::frexp(scales[i], &exponent) == 0.5f, "a scale is no power of two");
    const DeviceLock lock(*device);
    for (int part = 0; part < 2; ++part)
      for (int head = 0; head < heads; ++head, scales += dim)
        std::copy_n(scales, dim, &channel_scales_[((size_t(layer) * heads + head) * 2 + part) * padded_dim(dim)]);
  }

  // Copies slot sources[i] to targets[i], in that order, in every layer. Slots count across the pool.
  void move(const std::vector<int>& sources, const std::vector<int>& targets) {
    require(sources.size() == targets.size(), "sources and targets differ in length");
    for (const auto* slots : {&sources, &targets})
      for (int slot : *slots) require(slot >= 0 && slot / kPageSlots < pages, "a slot is outside the cache");
    const DeviceLock lock(*device);
    for (const auto* slots : {&sources, &targets})
      for (int slot : *slots) commit(slot / kPageSlots);
    device->pool.parallel_for(layers * heads, [&](int block, int) {
      std::byte* data = memory_.get() + size_t(block) * layout_.bytes();
      for (size_t i = 0; i < sources.size(); ++i)
        move_slot(data + sources[i] / kPageSlots * page_bytes_, sources[i] % kPageSlots,
                  data + targets[i] / kPageSlots * page_bytes_, targets[i] % kPageSlots);
    });
  }

  // Frees their memory until they are next written.
  void discard(const std::vector<int>& numbers) {
    for (int page : numbers) require(page >= 0 && page < pages, "a page is outside the cache");
    const DeviceLock lock(*device);
    for (int page : numbers) {
      sys::decommit(memory_.get() + page * page_bytes_, page_bytes_);
      if (sys::kMustCommit) is_committed_[page] = false;
    }
  }

  const std::shared_ptr<Device> device;
  const KVFormat format;
  const int pages, layers, heads, dim;

 private:
  static constexpr int kRowBytes = 4 * kPageSlots;

  void move_slot(const std::byte* from, int source, std::byte* to, int target) const {
    const auto move_column = [&](int start, int bytes) {
      for (int row = start; row < start + bytes; row += kRowBytes)
        std::memmove(to + row + 4 * target, from + row + 4 * source, 4);
    };
    move_column(0, layout_.key_bytes);
    move_column(layout_.key_bytes + layout_.value_bytes, layout_.scale_bytes);
    from += layout_.key_bytes;
    to += layout_.key_bytes;
    const int row_bytes = layout_.value_bytes / kPageSlots;
    if (format == KVFormat::float32) std::memmove(to + target * row_bytes, from + source * row_bytes, row_bytes);
    else if (format == KVFormat::int16) move_integers<2>(from, source, to, target);
    else move_integers<1>(from, source, to, target);
  }

  // Of one value, whose numbers share their words with the neighbouring slots'.
  template <int kSize> void move_integers(const std::byte* from, int source, std::byte* to, int target) const {
    const auto place = [](int slot) { return slot * kSize / 4 * kRowBytes + slot * kSize % 4; };
    for (int block = 0; block < layout_.value_bytes; block += kDimBlock * kPageSlots * kSize)
      for (int word = block; word < block + kRowBytes; word += 4)
        std::memmove(to + word + place(target), from + word + place(source), kSize);
  }

  size_t page_bytes_;
  HeadLayout layout_;
  std::vector<float> channel_scales_;  // [layer, head, keys or values, padded dim]
  std::shared_ptr<std::byte> memory_;
  std::vector<bool> is_committed_;
};

}  // namespace forerun
