#include "base/disk_cache.h"

#include <fmt/format.h>

#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

namespace respool {
namespace {

constexpr size_t kDigestSize = 16;

// FNV-1a, which unlike std::hash is the same in every process.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::string heading(const std::string& key) { return fmt::format("{}\n{}", key.size(), key); }

}  // namespace

std::filesystem::path DiskCache::path_of(const std::string& key) const { return folder_ / (digest(key) + ".bin"); }

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  const std::string entry = contents.str();
  const std::string expected = heading(key);
  if (entry.size() < expected.size() + kDigestSize || !entry.starts_with(expected)) return std::nullopt;
  std::string value = entry.substr(expected.size() + kDigestSize);
  if (entry.compare(expected.size(), kDigestSize, digest(value)) != 0) return std::nullopt;
  return value;
}

void DiskCache::write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  std::random_device random;
  const auto aside = folder_ / fmt::format("{:08x}{:08x}.tmp", random(), random());
  std::ofstream file(aside, std::ios::binary);
  file << heading(key) << digest(value) << value;
  file.close();
  if (file) std::filesystem::rename(aside, path_of(key), error);
  if (!file || error) std::filesystem::remove(aside, error);
}

}  // namespace respool
