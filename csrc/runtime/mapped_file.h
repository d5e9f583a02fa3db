#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

namespace forerun {

// Maps parts of an open file, copy on write.
//
// Reading a page that the file no longer has, because it was cut short or its disk is gone, raises SIGBUS.
// In these mappings such a page reads as zeros instead, and `has_lost_pages` tells the reader to discard its result.
class MappedFile {
 public:
  // The descriptor stays the caller's. It must be open during `map`, and a mapping may outlive it.
  explicit MappedFile(int descriptor) : descriptor_(descriptor) {}

  std::shared_ptr<std::byte> map(size_t offset, size_t bytes) const;
  bool has_lost_pages() const { return *lost_; }

 private:
  int descriptor_;
  std::shared_ptr<std::atomic<bool>> lost_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace forerun
