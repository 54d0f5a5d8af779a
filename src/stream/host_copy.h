#pragma once

#include <atomic>
#include <cstring>
#include <memory>

#include "stream/compressed.h"
#include "stream/pages.h"
#include "weights/stored_tensor.h"

namespace respool::stream {

// A weight's bytes off the device: in memory, in a checkpoint, or in both. In memory they are either plain or
// compressed. The file is never written.
class HostCopy {
 public:
  // Without `stored`, the caller fills it through `overwrite`. Wherever the weight lies, its address is `skew` bytes
  // past an aligned one, since kernels go by that.
  HostCopy(int64_t bytes, int64_t skew, std::shared_ptr<const weights::StoredTensor> stored = nullptr)
      : pages_(skew + bytes), bytes_(bytes), skew_(skew), stored_(std::move(stored)) {}

  // Takes over the memory in which a weight of the CPU lies, so that pointers to it stay good. The CPU pins nothing,
  // and its pages are only counted.
  HostCopy(int64_t bytes, int64_t skew, std::shared_ptr<char> memory, bool is_shared)
      : pages_(skew + bytes), memory_(std::move(memory)), bytes_(bytes), skew_(skew), is_shared_(is_shared) {}

  // The same bytes, with no memory in common.
  std::shared_ptr<HostCopy> clone() const {
    auto copy = std::make_shared<HostCopy>(bytes_, skew_, stored_);
    copy->holds_halves_ = holds_halves_;
    if (!stored_) read(0, bytes_, copy->address());
    return copy;
  }

  int64_t bytes() const { return bytes_; }
  int64_t skew() const { return skew_; }
  // The address never changes. The bytes are there after `edit`, and after `cache` unless they are compressed.
  char* address() const { return memory_ ? memory_.get() : pages_.data() + skew_; }
  // The whole pages that hold the bytes when they are in memory.
  std::span<char> pages() const {
    return compressed_ ? compressed_->memory() : std::span(pages_.data(), pages_.size());
  }
  bool is_in_memory() const { return !stored_ || cached_; }
  const std::shared_ptr<const weights::StoredTensor>& stored() const { return stored_; }
  bool is_in_file() const { return stored_ != nullptr; }

  // Whether others can write to its memory unseen, as through a NumPy array. Only where the device is the CPU.
  bool is_shared() const { return is_shared_; }
  void share() {
    edit();
    is_shared_ = true;
  }

  // Says that the bytes are 16-bit floats.
  void mark_halves() { holds_halves_ = true; }
  // Nothing outside can have the address of its bytes, so they can be given up.
  bool owns_memory() const { return !memory_ && !is_shared_; }
  bool may_compress() const {
    constexpr int64_t kSmallest = 256 << 10;
    return holds_halves_ && owns_memory() && !compressed_ && bytes_ >= kSmallest && bytes_ % 2 == 0 && skew_ % 16 == 0;
  }
  const Compressed* compressed() const { return compressed_.get(); }

  // These take the place of the plain bytes. With null the bytes are gone, until `overwrite`.
  void replace(std::unique_ptr<Compressed> compressed) {
    compressed_ = std::move(compressed);
    cached_ = true;
    pages_.discard();
  }

  void read(int64_t first, int64_t count, char* to) const {
    if (compressed_) return compressed_->read(first, count, to);
    if (!is_in_memory()) return stored_->read(first, count, to);
    std::memcpy(to, address() + first, count);
  }

  void cache() {
    if (!is_in_memory()) stored_->read(0, bytes_, address());
    cached_ = true;
  }

  // Frees the memory if the file has the same bytes.
  void uncache() {
    if (stored_) replace(nullptr);
    cached_ = false;
  }

  // For a caller that changes some of the bytes, or all of them. The file no longer counts.
  char* edit() {
    compressed_ ? compressed_->read(0, bytes_, address()) : cache();
    return overwrite();
  }
  char* overwrite() {
    stored_.reset();
    compressed_.reset();
    return address();
  }

 private:
  Pages pages_;
  std::shared_ptr<char> memory_;  // in place of the pages
  int64_t bytes_;
  int64_t skew_;
  std::shared_ptr<const weights::StoredTensor> stored_;
  std::unique_ptr<Compressed> compressed_;
  bool holds_halves_ = false;
  bool cached_ = false;
  std::atomic<bool> is_shared_ = false;
};

}  // namespace respool::stream
