#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "stream/pages.h"

namespace respool::stream {

// A weight's bytes in the chunks of codec.h.
class Compressed {
 public:
  using Read = std::function<void(int64_t first, int64_t count, char* to)>;

  // Null if it would save too little, or once `stop` is set. The count of bytes must be even.
  static std::unique_ptr<Compressed> of(int64_t bytes, const Read& read, const std::atomic<bool>& stop);

  int64_t raw_bytes() const { return raw_bytes_; }
  int64_t bytes() const { return offsets_.back(); }
  const char* data() const { return pages_.data(); }
  // Whole pages.
  std::span<char> memory() const;
  // Where each chunk starts, and where the last one ends.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  void read(int64_t first, int64_t count, char* to) const;

 private:
  explicit Compressed(int64_t raw_bytes);

  int64_t raw_bytes_;
  Pages pages_;
  std::vector<int64_t> offsets_{0};
};

}  // namespace respool::stream
