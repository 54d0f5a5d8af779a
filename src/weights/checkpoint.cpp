#include "weights/checkpoint.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <cstring>

#include "weights/error.h"
#include "weights/folder.h"

namespace respool::weights {

namespace fs = std::filesystem;

Checkpoint::Checkpoint(const fs::path& path) {
  std::error_code ignored;  // opening reports it
  const bool is_folder = fs::is_directory(path, ignored);
  const File& file = files_.emplace_back(is_folder ? find_checkpoint(path) : path);
  if (strcasecmp(fs::path(file.path()).extension().c_str(), ".json") == 0) {
    // As in transformers, even if a config names an index further down.
    open_shards(file, is_folder ? path : path.parent_path());
  } else {
    tensors_ = read_header(file);
  }
}

void Checkpoint::open_shards(const File& index, const fs::path& folder) {
  const std::map<std::string, std::string> shard_of = read_index(index);
  std::map<std::string, std::string> one_tensor_of;  // by shard
  for (const auto& [name, shard] : shard_of) one_tensor_of.emplace(shard, name);

  std::map<std::string, const File*> found;
  for (const auto& [shard, example] : one_tensor_of) {
    try {
      files_.emplace_back(folder / shard);
    } catch (const Error& error) {
      std::error_code ignored;
      const bool is_missing = fs::status(folder / shard, ignored).type() == fs::file_type::not_found;
      throw Error(fmt::format("{}: tensor {}: its shard {}: {}", index.path(), example,
                              is_missing ? "is missing" : "cannot be read", error.what()));
    }
    // The index decides between copies of a tensor. One that it does not list counts too, as in transformers.
    for (StoredTensor& tensor : read_header(files_.back())) {
      const auto listed = shard_of.find(tensor.name);
      if (listed != shard_of.end() && listed->second != shard) continue;
      const auto [first, is_new] = found.emplace(tensor.name, tensor.file);
      if (!is_new) tensor.fail(fmt::format("{} holds it too, and the index names neither", first->second->path()));
      tensors_.push_back(std::move(tensor));
    }
  }
  for (const auto& [name, shard] : shard_of) {
    if (!found.contains(name)) throw Error(fmt::format("{}: tensor {}: it is not in {}", index.path(), name, shard));
  }
}

bool same_contents(const StoredTensor& a, const StoredTensor& b) {
  if (a.type != b.type || a.shape != b.shape) return false;
  const uint64_t step = std::min<uint64_t>(a.bytes, 1 << 18);
  std::vector<char> left(step);
  std::vector<char> right(step);
  for (uint64_t first = 0; first < a.bytes; first += step) {
    const uint64_t count = std::min(step, a.bytes - first);
    a.read(first, count, left.data());
    b.read(first, count, right.data());
    if (std::memcmp(left.data(), right.data(), count) != 0) return false;
  }
  return true;
}

}  // namespace respool::weights
