#include "base/disk_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>
#include <string_view>
#include <vector>

namespace respool {
namespace {

constexpr size_t kDigestSize = 16;
constexpr uintmax_t kLooksPerLimit = 8;

uintmax_t on_disk(uintmax_t bytes) {
  constexpr uintmax_t kBlock = 4096;
  return (bytes + kBlock - 1) / kBlock * kBlock;
}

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
  std::error_code ignored;
  std::filesystem::last_write_time(path_of(key), std::filesystem::file_time_type::clock::now(), ignored);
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
  if ((written_ += on_disk(key.size() + value.size() + 2 * kDigestSize)) < limit_ / kLooksPerLimit) return;
  written_ = 0;
  trim();
}

// It leaves room for what is written before the next look, and removes only files of the kind that it writes.
void DiskCache::trim() const {
  struct File {
    std::filesystem::file_time_type used;
    uintmax_t bytes;
    std::filesystem::path path;
  };
  std::vector<File> files;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder_, error), end; !error && entry != end; entry.increment(error)) {
    const std::filesystem::path& path = entry->path();
    const std::string stem = path.stem().string();
    const bool is_ours = (path.extension() == ".bin" || path.extension() == ".tmp") && stem.size() == kDigestSize &&
                         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
    std::error_code gone;
    const uintmax_t bytes = is_ours ? entry->file_size(gone) : 0;
    if (is_ours && !gone) files.push_back({entry->last_write_time(gone), on_disk(bytes), path});
  }
  std::sort(files.begin(), files.end(), [](const File& a, const File& b) { return a.used > b.used; });
  uintmax_t total = 0;
  for (const File& file : files) {
    if ((total += file.bytes) > limit_ - limit_ / kLooksPerLimit) std::filesystem::remove(file.path, error);
  }
}

std::filesystem::path cache_folder(const char* name) {
  const std::pair<const char*, const char*> choices[] = {
      {"RESPOOL_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "respool"}, {"HOME", ".cache/respool"}};
  for (auto [variable, below] : choices) {
    const char* value = std::getenv(variable);
    if (value && *value) return std::filesystem::path(value) / below / name;
  }
  return {};
}

}  // namespace respool
