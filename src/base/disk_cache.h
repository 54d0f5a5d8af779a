#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace respool {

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

}  // namespace respool
