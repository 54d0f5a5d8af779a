#pragma once

#include <atomic>
#include <cstring>
#include <memory>

#include "stream/pages.h"
#include "weights/stored_tensor.h"

namespace respool::stream {

// A weight's bytes off the device: in memory, in a checkpoint, or in both. The file is never written.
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
    if (!stored_) read(0, bytes_, copy->address());
    return copy;
  }

  int64_t bytes() const { return bytes_; }
  int64_t skew() const { return skew_; }
  const Pages& pages() const { return pages_; }
  // The address never changes. The bytes are there if the copy is in memory.
  char* address() const { return memory_ ? memory_.get() : pages_.data() + skew_; }
  bool is_in_memory() const { return !stored_ || cached_; }
  bool is_in_file() const { return stored_ != nullptr; }

  // Whether others can write to its memory unseen, as through a NumPy array. Only where the device is the CPU.
  bool is_shared() const { return is_shared_; }
  void share() {
    edit();
    is_shared_ = true;
  }

  void read(int64_t first, int64_t count, char* to) const {
    if (!is_in_memory()) return stored_->read(first, count, to);
    std::memcpy(to, address() + first, count);
  }

  void cache() {
    if (!is_in_memory()) stored_->read(0, bytes_, address());
    cached_ = true;
  }

  // Frees the memory if the file has the same bytes.
  void uncache() {
    if (stored_) pages_.discard();
    cached_ = false;
  }

  // For a caller that changes some of the bytes, or all of them. The file no longer counts.
  char* edit() {
    cache();
    return overwrite();
  }
  char* overwrite() {
    stored_.reset();
    return address();
  }

 private:
  Pages pages_;
  std::shared_ptr<char> memory_;  // in place of the pages
  int64_t bytes_;
  int64_t skew_;
  std::shared_ptr<const weights::StoredTensor> stored_;
  bool cached_ = false;
  std::atomic<bool> is_shared_ = false;
};

}  // namespace respool::stream
