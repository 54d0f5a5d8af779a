#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>

namespace respool {

// A folder of values by key that any number of processes may share. An entry holds its whole key and a checksum,
// so a collision or a damaged file reads as a miss. A folder that cannot be written only costs time.
// Past its limit it drops the entries that were used longest ago.
class DiskCache {
 public:
  static constexpr uintmax_t kDefaultLimit = 512 << 20;  // bytes on disk

  explicit DiskCache(std::filesystem::path folder, uintmax_t limit = kDefaultLimit)
      : folder_(std::move(folder)), limit_(limit) {}

  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  void trim() const;

  std::filesystem::path folder_;
  uintmax_t limit_;
  mutable std::atomic<uintmax_t> written_ = limit_;  // since the last look at the folder's size
};

// The folder of this name under $RESPOOL_CACHE_DIR, $XDG_CACHE_HOME/respool or ~/.cache/respool; empty if none of them
// is set.
std::filesystem::path cache_folder(const char* name);

}  // namespace respool
