#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace respool::cuda {

// A folder of values by key that any number of processes may share. An entry holds its whole key and a checksum,
// so a collision or a damaged file reads as a miss. A folder that cannot be written only costs time.
class DiskCache {
 public:
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
};

// `kernels` under $RESPOOL_CACHE_DIR, $XDG_CACHE_HOME/respool or ~/.cache/respool; empty if none of them is set.
std::filesystem::path kernel_cache_folder();

}  // namespace respool::cuda
